"""Live mode: the page, with a server behind it that only this user's browser can reach."""

import json
import secrets
import socket
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from pathsum.answers.result import Result, plain
from pathsum.answers.view import View
from pathsum.api import Expansion, Model
from pathsum.errors import PathsumError, check_count
from pathsum.report.view import page, page_data, ribbon_data, table_html

MOST_BYTES = 1 << 16

_QUESTION = ("prompt", "target", "versus", "mlp")
_DETAILS: dict[str, dict[str, type]] = {
    "explain": {},
    "open": {"pattern": str},
    "sum": {"pattern": str},
    "why": {"head": str, "to": int},
    "swap": {"position": int, "token": str},
    "ablate": {"site": str},
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Frame-Options": "DENY",
}


class Session:
    """Answers the page's questions, one at a time. `options` go to every expansion."""

    def __init__(
        self, model: Model, first: dict[str, str], ribbons: int, options: dict[str, Any]
    ) -> None:
        self.model, self.ribbons, self.options = model, ribbons, options
        self._lock = threading.Lock()
        self._expand = lru_cache(maxsize=2)(self._expanded)
        self.page = page(self.answer("explain", first))

    def answer(self, action: str, asked: dict[str, Any]) -> dict[str, Any]:
        question = {key: asked[key] for key in _QUESTION}
        with self._lock:
            paths, view = self._expand(*question.values())
            if action == "explain":
                return page_data(view) | {"live": question}
            if action == "open":
                return plain(view.open(asked["pattern"]))
            if action == "sum":
                picture = plain(ribbon_data(view.ribbons(asked["pattern"])))
                return picture | {"html": table_html(paths.sum(asked["pattern"]))}
            result: Result
            if action == "why":
                result = paths.attention(asked["head"], to=asked["to"], top=5)
            elif action == "swap":
                result = paths.swap(asked["position"], asked["token"], top=3)
            else:
                sides: dict[str, Any] = {key: question[key] or None for key in ("target", "versus")}
                result = self.model.patch(
                    [question["prompt"]], asked["site"], **sides, **self.options
                )
            return {"html": table_html(result)}

    def _expanded(self, prompt: str, target: str, versus: str, mlp: str) -> tuple[Expansion, View]:
        paths = self.model.expand(prompt, target or None, versus or None, mlp=mlp, **self.options)
        return paths, View(paths._paths, self.ribbons)


def application(session: Session, token: str) -> Starlette:
    def refusal(problem: str, status: int) -> Response:
        return JSONResponse({"problem": problem}, status, _HEADERS)

    async def respond(request: Request) -> Response:
        given = request.query_params.get("token", "")
        if not secrets.compare_digest(given.encode(), token.encode()):
            return refusal("Open the address that pathsum printed, with its token.", 403)
        if request.method != "POST":
            return HTMLResponse(session.page, headers=_HEADERS)
        body = b""
        async for piece in request.stream():
            if len(body := body + piece) > MOST_BYTES:
                return refusal(
                    f"The request is over {MOST_BYTES:,} bytes. Shorten the prompt.", 413
                )
        action, asked = request.path_params["action"], _parsed(body)
        fields = dict.fromkeys(_QUESTION, str) | _DETAILS.get(action, {})
        if action not in _DETAILS or fields != {key: type(asked.get(key)) for key in fields}:
            return refusal("This is not a request that the page makes.", 400)
        try:
            # In a thread, so that the server goes on answering while the model works.
            reply = await run_in_threadpool(session.answer, action, asked)
        except PathsumError as error:
            reply = {"problem": str(error)}
        return Response(json.dumps(reply), media_type="application/json", headers=_HEADERS)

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
    with listener:
        token = secrets.token_urlsafe(24)
        config = uvicorn.Config(
            application(start(), token), log_level="error", timeout_graceful_shutdown=1
        )
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}", flush=True)
        print("Open that address. Ctrl-C stops the server.", file=sys.stderr)
        uvicorn.Server(config).run([listener])


def _parsed(body: bytes) -> dict[str, Any]:
    try:
        asked = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return asked if isinstance(asked, dict) else {}
