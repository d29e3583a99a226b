"""Tracks the open episodes. The server's thread queues requests, and one other answers them."""

import queue
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.config.settings import Server
from harness.envs.adapters import DictStep
from harness.sampling.external_episodes import ExternalEpisodes
from harness.serving import schemas
from harness.serving.schemas import End, RequestError, Start, Step

_SECONDS_BETWEEN_EXPIRY_CHECKS = 0.25


class Request(NamedTuple):
    episode: str | None
    message: Start | Step
    reply: Callable[[dict[str, Any] | RequestError], None]


@dataclass
class _Episode:
    slot: int
    last_request_time: float = field(default_factory=time.monotonic)
    agents: set[str] = field(default_factory=set)


class RequestBatcher:
    def __init__(self, external_episodes: ExternalEpisodes, settings: Server) -> None:
        self.external_episodes, self._settings = external_episodes, settings
        self.requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self.episodes: dict[str, _Episode] = {}
        self._deferred: deque[Request] = deque()
        self._free_slots = list(reversed(range(settings.max_episodes)))
        self._next_expiry_check = 0.0

    def process_requests(self, max_steps: int) -> None:
        """Answer the queued requests, with one forward pass per policy. Waits briefly if none."""
        waiting, self._deferred = self._deferred, deque()
        try:
            if not waiting:
                waiting.append(self.requests.get(timeout=_SECONDS_BETWEEN_EXPIRY_CHECKS))
            while True:
                waiting.append(self.requests.get_nowait())
        except queue.Empty:
            pass
        batch: dict[str, tuple[Request, DictStep]] = {}
        for request in waiting:
            if request.episode in batch or len(batch) >= max_steps:
                self._deferred.append(request)
                continue
            try:
                if isinstance(request.message, Start):
                    request.reply({"episode_id": self._start(request.message)})
                else:
                    assert request.episode is not None
                    batch[request.episode] = request, self._accept(request.episode, request.message)
            except RequestError as error:
                request.reply(error)
        if batch:
            self._answer(batch)
        if not self._deferred and len(batch) < max_steps:
            self._expire()

    def _start(self, message: Start) -> str:
        name = message.episode_id or uuid.uuid4().hex
        if name in self.episodes:
            raise RequestError(409, "episode_id", f"Episode {name} is already open.")
        if not self._free_slots:
            raise RequestError(
                429, None, f"{len(self.episodes)} episodes are open, the most that there may be."
            )
        self.episodes[name] = _Episode(self._free_slots.pop())
        return name

    def _accept(self, name: str, message: Step) -> DictStep:
        if (episode := self.episodes.get(name)) is None:
            raise RequestError(
                404,
                "episode_id",
                f"No episode {name:.100} is open. One expires after "
                f"{self._settings.episode_timeout:g} s of silence, and none outlasts the server.",
            )
        step = schemas.checked(message, self.external_episodes)
        gone = {a for flags in (message.terminated, message.truncated) for a in flags if flags[a]}
        agents = (episode.agents | message.observations.keys()) - gone
        if len(agents) > schemas.MAX_AGENTS:
            raise RequestError(
                422,
                "observations",
                f"An episode may have {schemas.MAX_AGENTS:,} agents at once. Name those that "
                "leave in terminated.",
            )
        episode.agents, episode.last_request_time = agents, time.monotonic()
        return step

    def _answer(self, batch: dict[str, tuple[Request, DictStep]]) -> None:
        answers = self.external_episodes.step(
            {self.episodes[n].slot: step for n, (_, step) in batch.items()}
        )
        for name, (request, _) in batch.items():
            actions = answers[self.episodes[name].slot]
            if isinstance(request.message, End):
                self._free_slots.append(self.episodes.pop(name).slot)
            request.reply({"actions": {agent: schemas.plain(a) for agent, a in actions.items()}})

    def _expire(self) -> None:
        """Truncate the episodes that have timed out.

        Call it only when the queue has just been emptied, as a client that seems silent may have
        been waiting for the learner.
        """
        now = time.monotonic()
        if now < self._next_expiry_check:
            return
        self._next_expiry_check = now + _SECONDS_BETWEEN_EXPIRY_CHECKS
        for name, episode in list(self.episodes.items()):
            if now - episode.last_request_time > self._settings.episode_timeout:
                self.external_episodes.abandon(episode.slot)
                self._free_slots.append(self.episodes.pop(name).slot)
