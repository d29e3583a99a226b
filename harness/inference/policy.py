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

        The arguments are what `step()` returns. Rewards are needed for `lstm_use_prev_reward`,
        the two flags if an agent's id can be used again, and infos if they hold an `action_mask`.
        """
        if not isinstance(observations, Mapping):
            raise EnvError(
                f"act() takes observations by agent id, not {observations!r:.60}. A Gymnasium "
                "environment's one agent is called 'agent'."
            )
        step = DictStep(observations, rewards or {}, terminated or {}, truncated or {}, infos or {})
        self._episodes.check(step)
        return self._episodes.step({0: step})[0]

    __call__ = act

    def reset(self) -> None:
        """Forget every agent's state, before a new episode."""
        self._episodes.abandon(0)
