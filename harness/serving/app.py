"""The HTTP routes of the policy server."""

import asyncio
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from harness.config.settings import Server
from harness.envs.serialization import layout_to_json
from harness.serving import address
from harness.serving.guard import error_response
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
from harness.serving.thread import ServerThread


def application(batcher: RequestBatcher) -> FastAPI:
    app = FastAPI(
        title="harness policy server",
        version="1",
        # Those pages load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": ErrorResponse}},
    )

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
            return error_response(result.status, result.field, str(result))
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
            return error_response(400, "body", "The body must be JSON, sent as application/json.")
        text = first["msg"].removeprefix("Value error, ")
        return error_response(422, field, f"{field}: {text}.")

    @app.exception_handler(HTTPException)
    async def failed(_: Any, error: HTTPException) -> JSONResponse:
        field = "body" if error.status_code in (400, 413) else None
        return error_response(error.status_code, field, str(error.detail))

    return app


def start_server(batcher: RequestBatcher, settings: Server) -> ServerThread:
    listener = address.listen(settings)
    return ServerThread(application(batcher), listener, settings.host, settings.episode_timeout)
