"""The HTTP routes, served from a thread."""

import asyncio
import secrets
import threading
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from harness.config.settings import Server
from harness.envs.serialization import layout_to_json
from harness.serving import address
from harness.serving.schemas import (
    Actions,
    End,
    ErrorResponse,
    Health,
    RequestError,
    Start,
    Started,
    Step,
)
from harness.serving.sessions import Request, RequestBatcher

MAX_BODY_BYTES = 8 << 20


def _error_response(status: int, field: str | None, text: str) -> JSONResponse:
    # A lone surrogate from the request would stop the answer from being encoded.
    error, field = (each and each.encode(errors="replace").decode() for each in (text, field))
    return JSONResponse({"error": error, "field": field}, status)


class _AuthAndSizeMiddleware:
    """Checks the token, and the size of a body before it is parsed."""

    def __init__(self, app: Any, token: str | None) -> None:
        self._app, self._expected = app, token and f"Bearer {token}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers, app = dict(scope["headers"]), self._app
        is_authorised = not self._expected or secrets.compare_digest(
            headers.get(b"authorization", b""), self._expected
        )
        if not is_authorised and scope["path"] != "/health":
            app = _error_response(
                401, "Authorization", "Send the header Authorization: Bearer TOKEN."
            )
        elif int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            app = _error_response(413, "body", _TOO_LARGE)
        size = 0

        async def counted() -> Any:
            nonlocal size
            event = await receive()
            size += len(event.get("body", b""))
            if size > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return event

        await app(scope, counted, send)


_TOO_LARGE = f"A body may have {MAX_BODY_BYTES >> 20} MiB at most."


def application(batcher: RequestBatcher) -> FastAPI:
    app = FastAPI(
        title="harness policy server",
        version="1",
        # Those pages load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": ErrorResponse}},
    )
    app.add_middleware(_AuthAndSizeMiddleware, token=address.token())

    async def submit(episode: str | None, message: Start | Step) -> Any:
        loop = asyncio.get_running_loop()
        answer = loop.create_future()

        def set_result_once(result: Any) -> None:
            if not answer.done():
                answer.set_result(result)

        def reply(result: Any) -> None:
            loop.call_soon_threadsafe(set_result_once, result)

        batcher.requests.put(Request(episode, message, reply))
        if isinstance(result := await answer, RequestError):
            return _error_response(result.status, result.field, str(result))
        return JSONResponse(result)

    @app.get("/health")
    async def health() -> Health:
        """Needs no token, and answers while the learner is busy."""
        return Health(status="ok", open_episodes=len(batcher.episodes))

    @app.get("/v1/policies")
    async def policies() -> dict[str, Any]:
        """Each policy's agents and spaces."""
        described: dict[str, Any] = layout_to_json(batcher.external_episodes.layout)["policies"]
        return described

    @app.post("/v1/episodes", response_model=Started)
    async def start_episode(message: Start | None = None) -> Any:
        """Open an episode."""
        return await submit(None, message or Start())

    @app.post("/v1/episodes/{episode_id}/actions", response_model=Actions)
    async def get_action(episode_id: str, message: Step) -> Any:
        """Report a step, and get an action for each agent that has an observation."""
        return await submit(episode_id, message)

    @app.post("/v1/episodes/{episode_id}/end", response_model=Actions)
    async def end_episode(episode_id: str, message: End | None = None) -> Any:
        """Report the last step, and close the episode."""
        return await submit(episode_id, message or End())

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Any, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        field = ".".join(f"{part!s:.200}" for part in first["loc"][1:]) or "body"
        if first["type"] == "json_invalid" or isinstance(first.get("input"), bytes):
            return _error_response(400, "body", "The body must be JSON, sent as application/json.")
        return _error_response(422, field, f"{field}: {first['msg']}.")

    @app.exception_handler(HTTPException)
    async def failed(_: Any, error: HTTPException) -> JSONResponse:
        field = "body" if error.status_code in (400, 413) else None
        return _error_response(error.status_code, field, str(error.detail))

    return app


class ServerThread:
    def __init__(self, batcher: RequestBatcher, settings: Server) -> None:
        config = uvicorn.Config(
            application(batcher),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=max(5, int(settings.episode_timeout)),
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        sockets = [address.listen(settings)]
        self._thread = threading.Thread(target=self._server.run, args=[sockets], daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(5)
