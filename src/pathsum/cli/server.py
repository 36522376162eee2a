"""Live mode: the page, with a server behind it that only this user's browser can reach.

One thread runs the model. Work that the browser has given up on is dropped from its queue, or
stopped at its next layer, and so is all work on Ctrl-C.
"""

import asyncio
import json
import secrets
import socket
import sys
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from threading import Event
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from pathsum.cli.session import Session, is_request
from pathsum.draw.page_wording import for_page
from pathsum.errors import PathsumError, check_count
from pathsum.progress import until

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
            return refusal(f"The request is over {MOST_BYTES:,} bytes. Shorten the prompt.", 413)
        action, asked = request.path_params["action"], _parsed(body)
        if not is_request(action, asked):
            return refusal("This is not a request that the page makes.", 400)
        unwanted = Event()
        job = asyncio.wrap_future(worker.submit(_answer, session, action, asked, unwanted))
        while not job.done():
            if is_stopping() or await request.is_disconnected():
                job.cancel()
                unwanted.set()
                return refusal("The server has stopped.", 503)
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
        reply = {"problem": for_page(str(error), live=True)}
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "memory" not in str(error):
            raise
        reply = {"problem": "Memory ran out. Use a shorter prompt."}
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
