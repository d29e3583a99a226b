"""The HTTP routes of the policy server, and the sampler that trains from its clients."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from harness.config import Experiment
from harness.config.settings import Server
from harness.envs.layout import EnvLayout
from harness.envs.serialization import layout_to_json
from harness.envs.vector.episode_stats import EpisodeStats
from harness.envs.vector.normalizer import Normalizer
from harness.models.actor import Actor
from harness.sampling.external_episodes import ExternalEpisodes
from harness.sampling.rollout import Rollout
from harness.sampling.sampler import Sampler
from harness.serving import address, schemas
from harness.serving.schemas import End, RequestError, Start, Step
from harness.serving.server import ServerThread, error_response
from harness.serving.sessions import Request, RequestBatcher


def application(batcher: RequestBatcher) -> FastAPI:
    app = FastAPI(
        title="harness policy server",
        version="1",
        # Those pages load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": schemas.ErrorResponse}},
    )

    async def submit(episode: str | None, message: Start | Step) -> Any:
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()  # So that it takes a result after a client has left.
        batcher.requests.put(Request(episode, message, answer.set_result))
        if isinstance(result := await asyncio.wrap_future(answer), RequestError):
            return error_response(result.status, result.field, str(result))
        return JSONResponse(result)

    @app.get("/health")
    async def health() -> schemas.Health:
        """Needs no token, and answers while the learner is busy."""
        return schemas.Health(status="ok", open_episodes=len(batcher.episodes))

    @app.get("/v1/policies")
    async def policies() -> dict[str, Any]:
        """Each policy's agents and spaces."""
        described: dict[str, Any] = layout_to_json(batcher.external_episodes.layout)["policies"]
        return described

    @app.post("/v1/episodes", response_model=schemas.Started)
    async def start_episode(message: Start | None = None) -> Any:
        """Open an episode."""
        return await submit(None, message or Start())

    @app.post("/v1/episodes/{episode_id}/actions", response_model=schemas.Actions)
    async def get_action(episode_id: str, message: Step) -> Any:
        """Report a step, and get an action for each agent that has an observation."""
        return await submit(episode_id, message)

    @app.post("/v1/episodes/{episode_id}/end", response_model=schemas.Actions)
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


class ExternalSampler(Sampler):
    """A request that comes during an update waits for it, and is answered by the new weights."""

    def __init__(
        self,
        layout: EnvLayout,
        experiment: Experiment,
        actors: Mapping[str, Actor],
        episode_stats: EpisodeStats,
        normalizers: dict[str, Normalizer],
    ) -> None:
        slots, self._episode_stats = experiment.server.max_episodes, episode_stats
        self._episodes = ExternalEpisodes(
            layout, experiment, actors, normalizers, slots, episode_stats=episode_stats
        )
        self._batcher = RequestBatcher(self._episodes, experiment.server, may_lack_rewards=True)
        self._server = start_server(self._batcher, experiment.server)

    def sample(self, steps: int, *, whole_episodes: bool) -> dict[str, Rollout]:
        goal = self._episode_stats.env_steps + steps
        while self._episode_stats.env_steps < goal:
            self._batcher.process_requests(goal - self._episode_stats.env_steps)
        return self._episodes.flush()

    def close(self) -> None:
        self._server.close()
