"""Collects a batch from clients, in place of stepping environments."""

from collections.abc import Mapping

from harness.config import Experiment
from harness.envs.spec import Layout
from harness.envs.vector.episode_stats import Tally
from harness.envs.vector.normalizer import Normalizer
from harness.sampling.actor import Actor
from harness.sampling.external_episodes import Switchboard
from harness.sampling.rollout import Columns


class ExternalCollector:
    """Requests that come while the learner learns wait for it, and get the new policy."""

    def __init__(
        self,
        layout: Layout,
        experiment: Experiment,
        actors: Mapping[str, Actor],
        tally: Tally,
        normalizers: dict[str, Normalizer],
    ) -> None:
        # Every runner imports this file, and few need a web framework.
        from harness.serving.app import Listener
        from harness.serving.sessions import Desk

        lines, self._tally = experiment.server.max_episodes, tally
        board = Switchboard(
            layout, experiment, actors, normalizers, lines, explore=True, tally=tally
        )
        self._desk = Desk(board, experiment.server)
        self._listener = Listener(self._desk, experiment.server)

    def collect(self, steps: int, *, whole_episodes: bool = False) -> dict[str, Columns]:
        goal = self._tally.env_steps + steps
        while self._tally.env_steps < goal:
            self._desk.work(goal - self._tally.env_steps)
        return self._desk.board.cut()

    def close(self) -> None:
        self._listener.close()
