"""Samples from the episodes that clients report, in place of stepping environments."""

from collections.abc import Mapping

from harness.config import Experiment
from harness.envs.layout import EnvLayout
from harness.envs.vector.episode_stats import EpisodeStats
from harness.envs.vector.normalizer import Normalizer
from harness.models.actor import Actor
from harness.sampling.external_episodes import ExternalEpisodes
from harness.sampling.rollout import Rollout
from harness.sampling.sampler import Sampler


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
        # Every runner imports this file, and few need a web framework.
        from harness.serving.app import start_server
        from harness.serving.sessions import RequestBatcher

        slots, self._episode_stats = experiment.server.max_episodes, episode_stats
        self._episodes = ExternalEpisodes(
            layout,
            experiment,
            actors,
            normalizers,
            slots,
            episode_stats=episode_stats,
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
