"""Collects a batch from clients, in place of stepping environments."""

from collections.abc import Mapping

from harness.config import Experiment
from harness.envs.spec import EnvLayout
from harness.envs.vector.episode_stats import EpisodeStats
from harness.envs.vector.normalizer import Normalizer
from harness.sampling.actor import Actor
from harness.sampling.external_episodes import ExternalEpisodes
from harness.sampling.rollout import Columns


class ExternalCollector:
    """Requests that come while the learner learns wait for it, and get the new policy."""

    def __init__(
        self,
        layout: EnvLayout,
        experiment: Experiment,
        actors: Mapping[str, Actor],
        episode_stats: EpisodeStats,
        normalizers: dict[str, Normalizer],
    ) -> None:
        # Every runner imports this file, and few need a web framework.
        from harness.serving.app import Listener
        from harness.serving.sessions import RequestBatcher

        lines, self._episode_stats = experiment.server.max_episodes, episode_stats
        board = ExternalEpisodes(
            layout,
            experiment,
            actors,
            normalizers,
            lines,
            explore=True,
            episode_stats=episode_stats,
        )
        self._batcher = RequestBatcher(board, experiment.server)
        self._listener = Listener(self._batcher, experiment.server)

    def collect(self, steps: int, *, whole_episodes: bool = False) -> dict[str, Columns]:
        goal = self._episode_stats.env_steps + steps
        while self._episode_stats.env_steps < goal:
            self._batcher.work(goal - self._episode_stats.env_steps)
        return self._batcher.board.cut()

    def close(self) -> None:
        self._listener.close()
