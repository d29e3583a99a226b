"""Plays whole episodes with loaded policies, one after another in one copy of the environment."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from harness.envs.schedule import EnvSchedule
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.envs.vector.timestep import Actions, TimeSteps
from harness.errors import EnvError
from harness.inference.loading import LoadedPolicies
from harness.inference.video import VideoRecorder
from harness.probing.history import MAX_CYCLE
from harness.sampling.collector import MAX_EPISODE_STEPS, Collector
from harness.seeding import seeded_globally

RAISED = "The environment or a player raised an exception."
OnStep = Callable[[dict[str, TimeSteps], dict[str, Actions]], None]
"""It is given what the networks have seen, and what they are about to do."""


class StopPlaying(BaseException):
    """Lets an `OnStep` end an episode. An Exception would be blamed on the user's code."""


def play_episodes(
    player: LoadedPolicies,
    seeds: Iterable[int],
    *,
    after: int | None = None,
    recorder: VideoRecorder | None = None,
    on_step: OnStep = lambda *_: None,
) -> Generator[Episode, None, None]:
    """An episode from each seed.

    With `after`, they are part of a longer series, of which so many came before. The actions then
    follow each episode's seed too, so that it goes the same in whichever part it is played.
    """
    experiment, layout, actors = player.experiment, player.layout, player.actors
    if recorder and recorder.wants_more:
        adapter = recorder.open_env(experiment, player.variant)
    else:
        cycle = MAX_CYCLE if layout.has_series_in_process else layout.cycle
        schedule = EnvSchedule(experiment, player.variant, *player.worker, cycle=cycle)
        adapter = schedule.make(0, after=after or 0)
    env = MultiAgentVectorEnv(
        [adapter],
        layout,
        experiment,
        episode_stats=EpisodeStats(infos_by_episode=True),
        normalizers=player.normalizers(),
        scripts=player.scripts,
    )
    collector = Collector(env, actors, experiment, greedy=player.greedy)
    is_stepping = np.ones(1, bool)
    with closing(env):
        for seed in seeds:
            if after is not None:
                player.seed_actions(seed)
            video = recorder if recorder and recorder.wants_more else None
            with seeded_globally(seed):
                env.reset(0, seed)
                for _ in range(MAX_EPISODE_STEPS):
                    if video:
                        video.add(env.adapters[0])
                    seen, actions = collector.observe(), collector.act(is_stepping)
                    on_step(seen, actions)
                    if env.step([0], actions):
                        break
                else:
                    raise EnvError(f"An episode has not ended in {MAX_EPISODE_STEPS:,} steps.")
                env.poll()  # Nobody acts on the final observations.
            episode, returns = env.episode_stats.episodes.pop(), defaultdict[str, float](float)
            for policy, value in episode.returns.items():
                returns[player.roles.get(policy, policy)] += value
            yield replace(episode, returns=dict(returns))


def play_briefly(
    player: LoadedPolicies,
    seeds: Iterable[int],
    steps: int,
    recorder: VideoRecorder | None = None,
    *,
    after: int | None = None,
    on_step: OnStep = lambda *_: None,
) -> None:
    """Stop once the players have acted so many times, even in the middle of an episode."""
    taken = itertools.count(1)

    def count(seen: dict[str, TimeSteps], actions: dict[str, Actions]) -> None:
        on_step(seen, actions)
        if next(taken) >= steps:
            raise StopPlaying

    with suppress(StopPlaying):
        list(play_episodes(player, seeds, after=after, recorder=recorder, on_step=count))
