"""Live mode: the page, with a server behind it that only this user's browser can reach.

A request carries its whole question, and depends on no earlier one. One thread runs the model.
Work that the browser has given up on is dropped from its queue, or stopped at its next layer,
and so is all work on Ctrl-C.
"""

import asyncio
import json
import re
import secrets
import socket
import sys
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import lru_cache
from threading import Event
from typing import Any, NamedTuple

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from pathsum.api import Expansion, Model
from pathsum.asking.ablations import OF_AN_EDIT
from pathsum.asking.arguments import is_chat, prompt_ids
from pathsum.draw.page import for_page, in_field, page
from pathsum.errors import PathsumError, check_count, is_out_of_memory
from pathsum.model.tokens import Reply
from pathsum.progress import until
from pathsum.questions.groups import AUTO, GroupsLike
from pathsum.questions.result import Result, plain
from pathsum.questions.view import View, table_html
from pathsum.text import quote, visible_lines

MOST_BYTES = 1 << 16

_SECONDS_BETWEEN_LOOKS = 0.05
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Frame-Options": "DENY",
}
_NO_TOKEN = "Open the address that pathsum printed, with its token. It is new at each start."
_NO_TOKEN_PAGE = (
    '<!doctype html><meta charset="utf-8"><meta name="color-scheme" content="light dark">'
    '<title>pathsum needs its token</title><body style="font:16px system-ui;margin:3em">'
    f"<h1>This address lacks the right token</h1><p>{_NO_TOKEN}"
)
# What each action needs besides the question, and what it may also be given.
_DETAILS: dict[str, dict[str, type]] = {
    "explain": {},
    "open": {"pattern": str},
    "sum": {"pattern": str},
    "why": {"head": str, "to": int},
    "swap": {"position": int, "token": str},
    "ablate": {"site": str},
}
_MOST_MEMBERS = 10_000
_LONGEST_REPLY = 64  # tokens. Every new prompt waits for it.
_POSITIONS = re.compile(r"[-0-9.]*[0-9]([, ]+[-0-9.]*[0-9])*[, ]*")
_POSITION = re.compile(r"(-?(?:0|[1-9][0-9]{0,8}))(\.\.(-?[0-9]{1,9})?)?")
_DASHED = re.compile(r"([0-9]+) *[-:\N{EN DASH}] *([0-9]+)")
# A question makes sense without the first few of these, however many that is.
_OPTIONAL = ("metric", "versus", "target", "edit", "blank", "contrast", "opening", "system")
_FIELD_OF_ACTION = {"sum": "matching", "swap": "token"}
_STOPPED = "The server has stopped. Start pathsum view --serve again, and open its new address."


class PageForm(NamedTuple):
    """The question that the page asks. An empty field was left out."""

    prompt: str
    target: str
    versus: str
    mlp: str
    contrast: str = ""
    blank: str = ""
    metric: str = ""
    edit: str = ""
    system: str = ""
    opening: str = ""
    clicked: str = ""  # the number of the token of the reply that is explained, if not the first

    @property
    def sides(self) -> dict[str, Any]:
        given = {"target": self.target, "versus": self.versus, "metric": self.metric}
        return {key: text or None for key, text in given.items()}


class FieldError(PathsumError):
    """What is wrong with one field of the form."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field


def is_positions(text: str) -> bool:
    """Whether the field for a blank is like "2, 5..7". Otherwise it is words of the prompt."""
    return bool(_POSITIONS.fullmatch(text))


def _is_request(action: str, asked: dict[str, Any]) -> bool:
    """Whether it has the fields that the page sends, each of its own type."""
    fields = dict.fromkeys(PageForm._fields, str) | {"shown": int} | _DETAILS.get(action, {})
    given = PageForm._field_defaults | {"shown": 0} | asked
    return action in _DETAILS and all(type(given.get(key)) is kind for key, kind in fields.items())


class Session:
    """Answers the page's questions, for one thread at a time. `options` go to every expansion."""

    def __init__(
        self,
        model: Model,
        first: PageForm,
        ribbons: int,
        options: dict[str, Any],
        groups: GroupsLike = AUTO,
    ) -> None:
        self.model, self.ribbons, self.options, self.groups = model, ribbons, options, groups
        self._first = first
        # A run is large and its page is small, so Back and Forward reach further than the runs kept.
        self._expand = lru_cache(maxsize=2)(self._expanded)
        self._explain = lru_cache(maxsize=8)(self._explained)
        self._reply = lru_cache(maxsize=32)(self._replied)
        self.page = page(self._explain(first))

    def answer(self, action: str, asked: dict[str, Any]) -> dict[str, Any]:
        question = PageForm(**{key: asked[key] for key in PageForm._fields if key in asked})
        if action == "explain":
            return self._explain(question)
        if action == "ablate":
            return {"html": table_html(self._ablation(question, asked["site"]), live=True)}
        paths, view = self._expand(question)
        if action == "open":
            check_count("shown", asked.get("shown", 0), _MOST_MEMBERS, least=0)
            return plain(view.open(asked["pattern"], asked.get("shown")))
        if action == "sum":
            picture = plain(view.ribbons(asked["pattern"], live=True))
            return picture | {"html": table_html(paths.sum(asked["pattern"]), live=True)}
        if action == "why":
            return {
                "html": table_html(paths.attention(asked["head"], to=asked["to"], top=5), live=True)
            }
        swapped = paths.swap(asked["position"], asked["token"], top=3)
        # The page shows the notes about the swap itself as warnings, above the tables.
        notes = [note for note in swapped.notes if note not in view.explained.notes]
        swapped.notes = [note for note in swapped.notes if note not in notes]
        return {"html": table_html(swapped, live=True), "notes": notes}

    def _expanded(self, question: PageForm) -> tuple[Expansion, View]:
        try:
            paths = self._paths(question)
        except PathsumError as error:
            raise FieldError(str(error), self._at_fault(question, str(error))) from None
        return paths, View(paths._paths, self.ribbons)

    def _at_fault(self, question: PageForm, message: str) -> str:
        """Fields are left out until the message goes."""
        for name in (name for name in _OPTIONAL if getattr(question, name)):
            question = question._replace(**{name: ""})
            try:
                self._paths(question)
            except PathsumError as error:
                if str(error) == message:
                    continue
            return name
        return "prompt"

    def _paths(self, question: PageForm) -> Expansion:
        options = self._options(question)
        if question.edit.strip():
            options["edit"] = question.edit
        else:
            options = {key: value for key, value in options.items() if key not in OF_AN_EDIT}
        return self.model.expand(question.prompt, mlp=question.mlp, **options)

    def _explained(self, question: PageForm) -> dict[str, Any]:
        _, view = self._expand(question)
        own = {"test": self._test(question), "reply": self._reply_data(question)}
        try:
            data = view.data(live=True, groups=self.groups)
        except PathsumError as error:
            # The form has no field for the groups, so they must not bar another question.
            if self.groups == AUTO or question == self._first:
                raise
            data, reason = view.data(live=True), str(error).partition(". ")[0].rstrip(".")
            data["notes"].append(f"--groups does not fit this question, and is left out. {reason}.")
        return data | own | {"live": question._asdict()}

    def _test(self, question: PageForm) -> str:
        """What the button that patches a site says."""
        ablation = self.options.get("ablation")
        if self.options.get("contrast_model"):
            return "Take {} from the contrast model"
        if ablation in (None, "contrast") and (question.contrast or question.blank):
            return "Take {} from the contrast"
        return "Zero {}" if ablation in (None, "zero") else "Patch {}"

    def _ablation(self, question: PageForm, site: str) -> Result:
        return self.model.patch(question.prompt, site, mlp=question.mlp, **self._options(question))

    def _options(self, question: PageForm) -> dict[str, Any]:
        options = question.sides | self.options
        options["contrast"] = question.contrast or None
        if is_chat(options.get("chat", False)):
            options["chat"] = self._chat_up_to_the_click(question)
        if not question.blank:
            return options | {"noise": None}
        return options | {"blank": self._blank(question, options)}

    def _blank(self, question: PageForm, options: dict[str, Any]) -> str | list[str]:
        """Numbers are positions if the prompt has such positions, and else words. Quotes mean words."""
        text, prompt, loaded = question.blank, question.prompt, self.model._loaded
        if re.fullmatch('".+"', text):
            return f"@{text}"
        if not is_positions(text) and not _DASHED.match(text):
            return text
        how = {"bos": options.get("bos", True), "chat": options.get("chat", False)}
        length, pieces = len(prompt_ids(loaded, prompt, **how)[0]), text.replace(",", " ").split()
        found = map(_POSITION.fullmatch, pieces)
        if text in prompt and not all(each and -length <= int(each[1]) < length for each in found):
            is_spaced = loaded.vocabulary.reads_text and f" {text}" in prompt
            return "@" + quote(" " * is_spaced + text)
        if dashed := _DASHED.search(text):
            raise PathsumError(
                f"{quote(dashed[0][:80])} is no range of positions. Write it as "
                f"{dashed[1][:9]}..{dashed[2][:9]}."
            )
        return pieces

    def _chat_up_to_the_click(self, question: PageForm) -> dict[str, Any]:
        chat = self._chat(question.system, question.opening)
        if question.clicked:
            ids = self._reply(question.prompt, question.system, question.opening).ids
            if question.clicked not in map(str, range(len(ids))):
                raise PathsumError(
                    f"The reply has no token {question.clicked[:20]}. Click one that it has."
                )
            # As ids, since a template may trim an opening, and its text may be cut in other tokens.
            chat["opening_ids"] = ids[: int(question.clicked)]
        return chat

    def _chat(self, system: str, opening: str) -> dict[str, Any]:
        fixed = self.options["chat"] if isinstance(self.options["chat"], dict) else {}
        return fixed | {"system": system or None, "opening": opening or None}

    def _replied(self, prompt: str, system: str, opening: str) -> Reply:
        return self.model.generate(prompt, _LONGEST_REPLY, chat=self._chat(system, opening))

    def _reply_data(self, question: PageForm) -> dict[str, Any] | None:
        if not is_chat(self.options.get("chat", False)):
            return None
        reply = self._reply(question.prompt, question.system, question.opening)
        texts = self.model._loaded.vocabulary.texts(reply.ids)
        return {
            "opening": visible_lines(question.opening),
            "tokens": list(map(visible_lines, texts)),
            "explained": None if question.target else int(question.clicked or 0),
            "finished": reply.finished,
        }


def application(
    session: Session, token: str, worker: Executor, is_stopping: Callable[[], bool]
) -> Starlette:
    def refusal(problem: str, status: int) -> Response:
        return JSONResponse({"problem": problem}, status, _HEADERS)

    async def respond(request: Request) -> Response:
        given = request.query_params.get("token", "")
        allowed = secrets.compare_digest(given.encode(), token.encode())
        if request.method != "POST":
            text, status = (session.page, 200) if allowed else (_NO_TOKEN_PAGE, 403)
            return HTMLResponse(text, status, _HEADERS)
        if not allowed:
            return refusal(_NO_TOKEN, 403)
        body = await _body(request)
        if len(body) > MOST_BYTES:
            return refusal(
                f"The form is over {MOST_BYTES:,} bytes. Shorten its longest field.", 413
            )
        action, asked = request.path_params["action"], _parsed(body)
        if not _is_request(action, asked):
            return refusal("This is not a request that the page makes. Reload the page.", 400)
        unwanted = Event()
        job = asyncio.wrap_future(worker.submit(_answer, session, action, asked, unwanted))
        while not job.done():
            if is_stopping() or await request.is_disconnected():
                job.cancel()
                unwanted.set()
                return refusal(_STOPPED, 503)
            await asyncio.wait([job], timeout=_SECONDS_BETWEEN_LOOKS)
        return Response(job.result(), media_type="application/json", headers=_HEADERS)

    return Starlette(
        routes=[Route("/", respond), Route("/{action}", respond, methods=["POST"])],
        # Another site can point its own name at this machine, so the name is checked.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])],
    )


def serve(start: Callable[[], Session], port: int) -> None:
    check_count("port", port, 65535, least=0)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise PathsumError(
            f"Port {port} cannot be used: {error.strerror}. Leave out --port."
        ) from None
    with listener, ThreadPoolExecutor(1) as worker:
        token = secrets.token_urlsafe(24)
        app = application(start(), token, worker, lambda: server.should_exit)
        config = uvicorn.Config(app, log_level="error", lifespan="off", timeout_graceful_shutdown=1)
        server: uvicorn.Server = uvicorn.Server(config)
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}", flush=True)
        print("Open that address. Ctrl-C stops the server.", file=sys.stderr)
        server.run([listener])


def _answer(session: Session, action: str, asked: dict[str, Any], unwanted: Event) -> str:
    try:
        with until(unwanted):
            reply = session.answer(action, asked)
    except PathsumError as error:
        field = error.field if isinstance(error, FieldError) else _FIELD_OF_ACTION.get(action)
        problem = for_page(str(error), live=True)
        reply = {"problem": in_field(problem, field) if field else problem, "field": field}
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        reply = {
            "problem": in_field("Memory ran out. Shorten it, or serve a smaller model.", "prompt")
        }
    return json.dumps(reply)


async def _body(request: Request) -> bytes:
    """Reading ends once it is past the limit. A request that was dropped half way has none."""
    body = b""
    try:
        async for piece in request.stream():
            if len(body := body + piece) > MOST_BYTES:
                break
    except ClientDisconnect:
        return b""
    return body


def _parsed(body: bytes) -> dict[str, Any]:
    try:
        asked = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return asked if isinstance(asked, dict) else {}
