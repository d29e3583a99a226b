"""Plays whole episodes with loaded policies, one after another in one copy of the environment."""

from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from harness.envs.layout import EnvLayout
from harness.envs.schedule import EnvSchedule
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.envs.vector.normalizer import Normalizer
from harness.envs.vector.scripted_policy import Script
from harness.envs.vector.timestep import Actions, TimeSteps
from harness.errors import EnvError
from harness.inference.loading import LoadedPolicies
from harness.inference.video import VideoRecorder
from harness.models.actor import Actor, RandomActor
from harness.probing.history import MAX_CYCLE
from harness.sampling.collector import MAX_EPISODE_STEPS, Collector
from harness.seeding import seeded_globally

OnStep = Callable[[dict[str, TimeSteps], dict[str, Actions]], None]
"""It is given what the networks have seen, and what they are about to do."""


@dataclass(frozen=True)
class Lineup:
    """Who plays each agent."""

    layout: EnvLayout
    actors: Mapping[str, Actor]
    normalizers: dict[str, Normalizer]
    greedy: Collection[str]
    rngs: Sequence[np.random.Generator] = ()
    """Those that the actors draw from."""
    scripts: Mapping[str, Script] | None = None
    roles: Mapping[str, str] = field(default_factory=dict)
    """The name under which a policy's rewards are reported, where that is not its own."""

    @classmethod
    def of(cls, trained: LoadedPolicies) -> "Lineup":
        rngs = list(trained.rngs.values())
        return cls(trained.layout, trained.actors, trained.normalizers(), trained.greedy, rngs)

    @classmethod
    def at_random(cls, trained: LoadedPolicies, rng: np.random.Generator) -> "Lineup":
        """With a random stand-in for each policy that learns."""
        policies, learners = trained.layout.policies, trained.learners
        actors = {} if len(learners) == len(policies) else trained.actors
        actors = actors | {name: RandomActor(policies[name].actions, rng) for name in learners}
        in_order = {name: actors[name] for name in policies}
        return cls(trained.layout, in_order, trained.normalizers(), trained.greedy)


def play_episodes(
    host: LoadedPolicies,
    lineup: Lineup,
    seeds: Iterable[int],
    *,
    after: int | None = None,
    recorder: VideoRecorder | None = None,
    recorded_episodes: int = 1,
    on_step: OnStep | None = None,
) -> Generator[Episode, None, None]:
    """An episode from each seed, in the environment of `host`.

    With `after`, they are part of a longer series, of which so many came before. The actions then
    follow each episode's seed too, so that it goes the same in whichever part it is played.
    """
    experiment, variant = host.experiment, host.variant
    if recorder:
        adapter = recorder.open_env(experiment, variant)
    else:
        cycle = MAX_CYCLE if host.layout.has_series_in_process else host.layout.cycle
        schedule = EnvSchedule(experiment, variant, *host.worker, cycle=cycle)
        adapter = schedule.make(0, after=after or 0)
    env = MultiAgentVectorEnv(
        [adapter],
        lineup.layout,
        experiment,
        episode_stats=EpisodeStats(infos_by_episode=True),
        normalizers=lineup.normalizers,
        scripts=lineup.scripts,
    )
    collector, is_stepping = (
        Collector(env, lineup.actors, experiment, greedy=lineup.greedy),
        np.ones(1, bool),
    )
    with closing(env):
        for number, seed in enumerate(seeds):
            for index, rng in enumerate(lineup.rngs if after is not None else ()):
                rng.bit_generator.state = np.random.PCG64([seed, 2, index]).state
            video = recorder if number < recorded_episodes else None
            with seeded_globally(seed):
                env.reset(0, seed)
                for _ in range(MAX_EPISODE_STEPS):
                    if video:
                        video.add(env.adapters[0])
                    seen, actions = collector.observe(), collector.act(is_stepping)
                    if on_step:
                        on_step(seen, actions)
                    if env.step([0], actions):
                        break
                else:
                    raise EnvError(f"An episode has not ended in {MAX_EPISODE_STEPS:,} steps.")
                if video:
                    video.end_episode(env.adapters[0])
                env.poll()  # Nobody acts on the final observations.
            episode, returns = env.episode_stats.episodes.pop(), defaultdict[str, float](float)
            for policy, value in episode.returns.items():
                returns[lineup.roles.get(policy, policy)] += value
            yield replace(episode, returns=dict(returns))
