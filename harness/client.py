"""A client of the policy server. It needs only the standard library, so this file can be copied."""

import http.client
import json
import os
import select
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

__all__ = ["PolicyClient", "ServerError"]

_ONLY_AGENT = "agent"


class ServerError(Exception):
    """The server refused a request. `field` names the part of it that is at fault."""

    def __init__(self, status: int, field: str | None, text: str) -> None:
        super().__init__(text)
        self.status, self.field = status, field


class _ByAgent(dict[Any, Any]):
    """Has the ids as they were sent. An id is also found by its text, in which it travels."""

    def __missing__(self, text: Any) -> Any:
        return {str(agent): value for agent, value in self.items()}[text]


class PolicyClient:
    """One connection, for one thread. Observations, rewards and actions are dicts by agent id.

    An observation that is not a dict stands for a single agent, and gets a bare action back.
    """

    def __init__(
        self, address: str, token: str | None = None, *, timeout: float = 600, wait: float = 60
    ) -> None:
        """Wait up to `timeout` seconds for each answer, and `wait` for the server to start."""
        url = urlsplit(address if "://" in address else f"http://{address}")
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        self._connection, self._prefix = kind(url.netloc, timeout=timeout), url.path.rstrip("/")
        self._headers, self._wait = {"Content-Type": "application/json"}, wait
        if token := token or os.environ.get("HARNESS_TOKEN"):
            self._headers["Authorization"] = f"Bearer {token}"
        self._address = url.netloc
        self._logged: dict[str, dict[str, dict[str, Any]]] = {}

    def start_episode(self, episode_id: str | None = None) -> str:
        deadline = time.monotonic() + self._wait
        while True:
            try:
                name = self._post("", {"episode_id": episode_id})["episode_id"]
            except ConnectionError:
                # Until a server is up, a port that Docker publishes accepts and then hangs up.
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.25)
            else:
                self._wait = 0
                return str(name)

    def get_action(self, episode_id: str, observation: Any, info: Any = None) -> Any:
        """`info` may hold each agent's `action_mask`."""
        is_single = not isinstance(observation, Mapping)
        if info is not None:
            self._log_infos(episode_id, {_ONLY_AGENT: info} if is_single else info)
        actions = self._report(episode_id, "actions", observation)["actions"]
        if is_single:
            return actions[_ONLY_AGENT]
        return _ByAgent({each: actions[str(each)] for each in observation if str(each) in actions})

    def log_returns(
        self,
        episode_id: str,
        reward: Any,
        info: Any = None,
        multiagent_done_dict: Mapping[Any, Any] | None = None,
    ) -> None:
        """Record the rewards for the last actions. They add up, and go with the next request."""
        logged = self._logged.setdefault(episode_id, {})
        if not isinstance(reward, Mapping):
            reward, info = {_ONLY_AGENT: reward}, None if info is None else {_ONLY_AGENT: info}
        rewards = logged.setdefault("rewards", {})
        for agent, value in _by_agent(reward).items():
            rewards[agent] = rewards.get(agent, 0.0) + float(value)
        if info is not None:
            self._log_infos(episode_id, info)
        ended = {a: True for a, done in _by_agent(multiagent_done_dict or {}).items() if done}
        logged.setdefault("terminated", {}).update(ended)

    def end_episode(
        self, episode_id: str, observation: Any = None, *, truncated: bool = False
    ) -> None:
        """`truncated`: a time limit ended it, so the last observation's value is bootstrapped."""
        self._report(
            episode_id, "end", {} if observation is None else observation, cut_short=bool(truncated)
        )

    def close(self) -> None:
        self._connection.close()

    def _log_infos(self, episode_id: str, infos: Mapping[Any, Any]) -> None:
        """A request has `infos` only if some were given, so the server can tell that none were."""
        logged = self._logged.setdefault(episode_id, {}).setdefault("infos", {})
        for agent, values in _by_agent(infos).items():
            logged.setdefault(agent, {}).update(values)

    def _report(self, episode_id: str, route: str, observation: Any, **others: Any) -> Any:
        each = observation if isinstance(observation, Mapping) else {_ONLY_AGENT: observation}
        logged = self._logged.pop(episode_id, {})
        body = {"observations": _by_agent(each), **logged, **others}
        try:
            return self._post(f"/{quote(episode_id, safe='')}/{route}", body)
        except ServerError as error:
            if logged and str(error.field).startswith(("observations", "infos")):
                self._logged[episode_id] = logged  # They go with the corrected request.
            raise

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        content, sock = json.dumps(body, default=_to_json).encode(), self._connection.sock
        # An idle connection is readable only if the server has closed it.
        if sock and select.select([sock], [], [], 0)[0]:
            self._connection.close()
        try:
            self._connection.request(
                "POST", f"{self._prefix}/v1/episodes{path}", content, self._headers
            )
            response = self._connection.getresponse()
            answer = response.read()
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            raise ConnectionError(f"No server answers at {self._address}: {error!r}") from None
        if response.status >= 500:
            raise ConnectionError(f"The server has failed or is stopping: {answer!r:.200}")
        if response.status != 200:
            refusal = json.loads(answer)
            raise ServerError(response.status, refusal["field"], refusal["error"])
        return json.loads(answer)


def _by_agent(values: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(agent): value for agent, value in values.items() if agent != "__all__"}


def _to_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
