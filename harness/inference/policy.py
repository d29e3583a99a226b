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

    def __init__(self, trained: LoadedPolicies, *, explore: bool) -> None:
        self._board = ExternalEpisodes(
            trained.layout,
            trained.experiment,
            trained.actors,
            trained.normalizers(),
            1,
            explore=explore,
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

        The arguments are what `step()` returns. Rewards matter to `lstm_use_prev_reward`, the
        flags to an id that comes back, and infos to an `action_mask`.
        """
        if not isinstance(observations, Mapping):
            raise EnvError(
                f"act() takes observations by agent id, not {observations!r:.60}. A Gymnasium "
                "environment's one agent is called 'agent'."
            )
        step = DictStep(observations, rewards or {}, terminated or {}, truncated or {}, infos or {})
        self._board.check(step)
        return self._board.answer({0: step})[0]

    __call__ = act

    def reset(self) -> None:
        """Forget every agent's state, before a new episode."""
        self._board.abandon(0)
