"""What `harness.load_policy` returns."""

from collections.abc import Hashable, Mapping
from typing import Any

from harness.envs.adapters import DictStep
from harness.errors import EnvError
from harness.inference.loading import LoadedPolicies
from harness.sampling.external_episodes import ExternalEpisodes

ByAgent = Mapping[Any, Any]


class Policy:
    """All of a run's policies, playing one episode at a time."""

    def __init__(self, loaded: LoadedPolicies) -> None:
        self._episodes = ExternalEpisodes(
            loaded.layout,
            loaded.experiment,
            loaded.actors,
            loaded.normalizers(),
            1,
            greedy=loaded.greedy,
        )

    def act(
        self,
        observations: ByAgent,
        rewards: ByAgent | None = None,
        terminated: ByAgent | None = None,
        truncated: ByAgent | None = None,
        infos: ByAgent | None = None,
    ) -> dict[Hashable, Any]:
        """An action for each agent that has an observation and is not done.

        The arguments are what `step()` returns. Rewards are required for `lstm_use_prev_reward`,
        and infos if training had masks in them. Pass the two flags if an id can be used again.
        """
        if not isinstance(observations, Mapping):
            raise EnvError(
                f"act() takes observations by agent id, not {observations!r:.60}. A Gymnasium "
                "environment's one agent is called 'agent'."
            )
        given: Any = observations, rewards, terminated, truncated, infos
        step = self._episodes.check(DictStep(*given), self._episodes.is_first(0))
        return self._episodes.step({0: step})[0]

    __call__ = act

    def reset(self) -> None:
        """Forget every agent's state, before a new episode."""
        self._episodes.abandon(0)
