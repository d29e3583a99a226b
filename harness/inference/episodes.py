"""Plays whole episodes with loaded policies, one after another in one copy of the environment."""

from collections.abc import Generator, Iterable, Mapping
from contextlib import closing

import numpy as np

from harness.envs.schedule import make_envs
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.episode_stats import EpisodeStats
from harness.errors import EnvError
from harness.inference.loading import LoadedPolicies
from harness.inference.video import VideoRecorder
from harness.sampling.actor import Actor, RandomActor
from harness.sampling.collector import MAX_EPISODE_STEPS, Collector, greedy_in_evaluation
from harness.seeding import seeded_globally


def random_actors(trained: LoadedPolicies, rng: np.random.Generator) -> dict[str, Actor]:
    """A random stand-in for each policy that learns."""
    return {
        name: RandomActor(policy.actions, rng)
        for name, policy in trained.layout.policies.items()
        if trained.experiment.settings_of(name).trainable
    }


def play_episodes(
    trained: LoadedPolicies,
    actors: Mapping[str, Actor],
    seeds: Iterable[int],
    explore: bool,
    recorder: VideoRecorder | None = None,
    recorded_episodes: int = 1,
) -> Generator[EpisodeStats, None, None]:
    """The statistics of an episode from each seed."""
    experiment, variant = trained.experiment, trained.variant
    (env,) = (
        [recorder.open_env(experiment, variant)]
        if recorder
        else make_envs(experiment, [0], variant)
    )
    vector_env = MultiAgentVectorEnv(
        [env], trained.layout, experiment, normalizers=trained.normalizers()
    )
    greedy = () if explore else greedy_in_evaluation(experiment, actors)
    collector = Collector(vector_env, actors, experiment, greedy=greedy)
    with closing(vector_env):
        for number, seed in enumerate(seeds):
            with seeded_globally(seed):
                vector_env.reset(0, seed)
                for _ in range(MAX_EPISODE_STEPS):
                    if recorder and number < recorded_episodes:
                        recorder.add(vector_env.adapters[0])
                    if collector.step(np.ones(1, bool)):
                        break
                else:
                    raise EnvError(f"An episode has not ended in {MAX_EPISODE_STEPS:,} steps.")
                if recorder and number < recorded_episodes:
                    recorder.end_episode(vector_env.adapters[0])
                vector_env.poll()  # Nobody acts on the final observations.
            yield vector_env.episode_stats.drain()
