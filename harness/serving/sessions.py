"""Tracks the open episodes. The server's thread queues requests, and one other answers them."""

import queue
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.config.settings import Server
from harness.envs.adapters import DictStep
from harness.errors import EnvError
from harness.sampling.external_episodes import ExternalEpisodes
from harness.serving import schemas
from harness.serving.schemas import End, RequestError, Start, Step

_SECONDS_BETWEEN_EXPIRY_CHECKS = 0.25
_NUMBERS_AT_ONCE, _NUMBERS_OPEN = 16_000_000, 100_000_000
"""How many inputs the agents of an episode or a batch, and of all open episodes, may have. A short
request can stand for many, as a list is padded to its greatest length."""
_NUMBERS_FOR_AN_AGENT = 1000
"""An allowance for all else that is kept of each agent."""


class Request(NamedTuple):
    episode: str | None
    message: Start | Step
    reply: Callable[[dict[str, Any] | RequestError], None]


@dataclass
class _Episode:
    slot: int
    last_request_time: float = field(default_factory=time.monotonic)
    agents: dict[str, int] = field(default_factory=dict)
    """How many numbers each takes."""
    numbers: int = 0


class RequestBatcher:
    def __init__(
        self, external_episodes: ExternalEpisodes, settings: Server, *, may_lack_rewards: bool
    ) -> None:
        """`may_lack_rewards` where clients train the policy, or have: no reward then means 0."""
        self._may_lack_rewards = may_lack_rewards
        self.external_episodes, self._settings = external_episodes, settings
        self.requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self.episodes: dict[str, _Episode] = {}
        self._deferred: list[Request] = []
        self._free_slots = list(reversed(range(settings.max_episodes)))
        self._next_expiry_check, self._open_numbers = 0.0, 0

    def process_requests(self, max_steps: int) -> None:
        """Answer the queued requests, with one forward pass per policy. Waits briefly if none."""
        waiting, self._deferred = self._deferred, []
        with suppress(queue.Empty):
            while True:
                waiting.append(self.requests.get(not waiting, _SECONDS_BETWEEN_EXPIRY_CHECKS))
        batch: dict[str, tuple[Request, DictStep]] = {}
        numbers = 0
        for request in waiting:
            if request.episode in batch or len(batch) >= max_steps or numbers >= _NUMBERS_AT_ONCE:
                self._deferred.append(request)
                continue
            try:
                if isinstance(request.message, Start):
                    request.reply({"episode_id": self._start(request.message)})
                else:
                    assert request.episode is not None
                    batch[request.episode] = request, self._accept(request.episode, request.message)
                    numbers += self.episodes[request.episode].numbers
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
        new = {a: self._numbers_of(a) for a in message.observations.keys() - episode.agents.keys()}
        gone = {a for flags in (message.terminated, message.truncated) for a in flags if flags[a]}
        agents = {a: size for a, size in (episode.agents | new).items() if a not in gone}
        added = sum(agents.values()) - episode.numbers
        encoded = episode.numbers + sum(new.values())
        if len(agents) > schemas.MAX_AGENTS or encoded > _NUMBERS_AT_ONCE:
            raise RequestError(
                422,
                "observations",
                f"An episode may have {schemas.MAX_AGENTS:,} agents at once, and fewer if their "
                "observations are large. Name those that leave in terminated.",
            )
        if self._open_numbers + added > _NUMBERS_OPEN and not isinstance(message, End):
            raise RequestError(429, "observations", "The open episodes have too many agents.")
        if self._may_lack_rewards:
            message.model_fields_set.add("rewards")
        is_first = self.external_episodes.is_first(episode.slot)
        step = schemas.checked(message, self.external_episodes, is_first)
        episode.agents, episode.last_request_time = agents, time.monotonic()
        episode.numbers += added
        self._open_numbers += added
        return step

    def _numbers_of(self, agent: str) -> int:
        episodes = self.external_episodes
        try:
            return episodes.layout.policies[episodes.policy_of(agent)].size + _NUMBERS_FOR_AN_AGENT
        except EnvError:  # `schemas.checked` says what is wrong.
            return 0

    def _answer(self, batch: dict[str, tuple[Request, DictStep]]) -> None:
        answers = self.external_episodes.step(
            {self.episodes[n].slot: step for n, (_, step) in batch.items()}
        )
        for name, (request, _) in batch.items():
            actions = answers[self.episodes[name].slot]
            if isinstance(request.message, End):
                self._close(name)
            request.reply({"actions": {agent: schemas.plain(a) for agent, a in actions.items()}})

    def _close(self, name: str) -> None:
        episode = self.episodes.pop(name)
        self._free_slots.append(episode.slot)
        self._open_numbers -= episode.numbers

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
                self._close(name)
