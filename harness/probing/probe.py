"""Runs an environment briefly, to learn its agents and spaces and to catch its faults early."""

import difflib
import time
import tracemalloc
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np

from harness import usercode
from harness.config import Experiment
from harness.config.score import info_key
from harness.envs.adapters import EnvAdapter, SingleAgentAdapter
from harness.envs.batched.adapter import OneWorldAdapter
from harness.envs.layout import EnvLayout, PolicyMapping, WorldsLayout
from harness.envs.model_settings import fit_layers
from harness.envs.schedule import (
    EnvSchedule,
    EnvVariant,
    evaluation_variant,
    make_envs,
    training_variants,
    without_draws,
)
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.timestep import NEXT
from harness.errors import ConfigError, EnvError
from harness.hardware.inventory import Machine
from harness.plan.resources import MAX_ENVS
from harness.probing import action_scale, input_advice
from harness.probing.autoreset import find_autoreset
from harness.probing.critic_inputs import CriticInputs
from harness.probing.discovery import (
    Discovered,
    declared_layout,
    discover,
    make_layout,
    refuse_changed_spaces,
)
from harness.probing.history import with_history
from harness.probing.input_advice import SeenInputs
from harness.probing.masks import MaskChecks
from harness.probing.random_play import RandomPlay
from harness.probing.rewards import RewardChecks
from harness.probing.running_statistics import refuse_running_statistics
from harness.probing.unread_args import UnreadArgs, play_until_read
from harness.spaces.masks import MaskShapeError

SMOKE_TEST_STEPS = 30
SMOKE_TEST_SECONDS = 2.0
_INFO_SEARCH_EPISODES, _MAX_INFOS_LISTED = 3, 20
_LARGE_BATCH, _LONG_SMOKE_TEST = 1 << 28, 5000
"""If a batch would hold more numbers than the first, its rows are counted over the second, a
longer run of steps."""
_ALLOCATOR_NOISE = 4 << 20
_EXAMPLE_ROWS, _MORE_RESETS = 4, 12


def probe_env(experiment: Experiment, seed: int = 0, only: EnvVariant | None = None) -> EnvLayout:
    """A layout for all the arguments that training and its evaluations use, or for one variant."""
    if experiment.env.is_external:
        layout = CriticInputs(experiment, declared_layout(experiment), []).layout()
    else:
        with usercode.user_code_errors("The environment raised an exception."):
            with closing(_Probe(experiment, seed)) as probe:
                layout = probe.run(only)
            layout = with_history(experiment, layout, only or EnvVariant())
            if (copies := experiment.resources.envs_per_runner) != "auto" and copies > MAX_ENVS:
                layout = replace(layout, env_bytes=_bytes_per_env(experiment, layout))
    fit_layers(experiment, layout)
    return layout


class _Probe:
    """It has one copy of the environment at a time."""

    def __init__(self, experiment: Experiment, seed: int) -> None:
        self._experiment, self._seed = experiment, seed
        self._open: tuple[EnvVariant, EnvAdapter] | None = None
        self._unread_args = UnreadArgs(experiment)
        self._info_keys: set[str] = set()
        self._worlds: WorldsLayout | None = None
        self._is_single_agent = False

    def run(self, only: EnvVariant | None) -> EnvLayout:
        experiment = self._experiment
        training = [without_draws(experiment, only)] if only else training_variants(experiment)
        evaluation = []
        if experiment.evaluation.args and not only:
            stages = dict.fromkeys((0, experiment.stage_count - 1))
            evaluation = [
                without_draws(experiment, evaluation_variant(experiment, n)) for n in stages
            ]
        found = list(map(self._discover, training))
        refuse_changed_spaces([*found, *map(self._discover, evaluation)])
        mapping = PolicyMapping.of(experiment, found[0].agents)
        lacks_policy = set(mapping.patterns) - set(map(mapping.policy_of, found[0].agents))
        if only and lacks_policy and (experiment.curriculum or experiment.evaluation.args):
            found[:0] = map(self._discover, training_variants(experiment))
        layout = self._layout = make_layout(experiment, found)
        self._seen = {name: SeenInputs(name, each) for name, each in layout.policies.items()}

        layout.with_bytes.update(name for name, p in layout.policies.items() if p.pixels.size)

        self._masks, self._rewards = (
            MaskChecks(experiment, layout),
            RewardChecks(experiment, layout),
        )
        with self._copy(training[0]) as adapter:
            action_scale.settle(experiment, layout, adapter)

        rows: Counter[str] = Counter()
        critic_inputs = CriticInputs(experiment, layout, found)
        for variant in training:
            with self._copy(variant) as adapter:
                rows |= self._rows_per_step(adapter)
                self._see_more_episodes(adapter)
                if not only:
                    self._rewards.play_on(adapter, self._seed)
                    self._rewards.settle(adapter, self._seed)
                critic_inputs.look_at(adapter, self._seed)
                refuse_running_statistics(experiment, layout, adapter)
                play_until_read(RandomPlay(experiment, layout, adapter, 0), adapter.config.unread)
                self._is_single_agent = isinstance(adapter, SingleAgentAdapter)
                if isinstance(adapter, OneWorldAdapter):
                    mode = "auto" if only else find_autoreset(experiment, adapter, layout.refusals)
                    self._worlds = WorldsLayout(
                        adapter.worlds.count, adapter.worlds.is_on_gpu, mode
                    )
        for variant in evaluation:
            with self._copy(variant) as adapter:
                self._smoke_test(adapter, SMOKE_TEST_STEPS)
        for name in layout.policies:
            layout.change(name, rows_per_step=rows.get(name, 1.0))
            layout.notes.extend(
                input_advice.wide_bounds(experiment, layout, name, self._seen[name])
            )
        with self._copy(training[-1]) as adapter:
            play = RandomPlay(experiment, layout, adapter, self._seed)
            self._masks.settle(found[-1], self._seen, play)
        if not only:
            self._look_for_infos(training[-1])
        self.close()
        self._unread_args.report(layout, only)
        layout.notes.extend(() if only else self._unseen_metrics())
        return replace(
            critic_inputs.layout(),
            worlds=self._worlds,
            is_single_agent=self._is_single_agent,
            reward_wait=self._rewards.wait,
        )

    def close(self) -> None:
        if self._open:
            (_, adapter), self._open = self._open, None
            self._unread_args.look_at(adapter)
            adapter.close()

    @contextmanager
    def _copy(self, variant: EnvVariant) -> Iterator[EnvAdapter]:
        """A copy with those arguments. An error in the block names the setting that gave them."""
        try:
            with usercode.user_code_errors("The environment raised an exception."):
                if not (self._open and self._open[0] is variant):
                    self.close()
                    schedule = EnvSchedule(self._experiment, variant, all_worlds=True)
                    self._open = variant, schedule.make(0)
                yield self._open[1]
        except ConfigError as error:
            hints = "".join(self._hints()) if error.__cause__ else ""
            if variant.setting == "env.args" and not hints:
                raise
            where = "" if variant.setting == "env.args" else f"With {variant.setting}: "
            raise ConfigError(f"{where}{error}{hints}") from error.__cause__

    def _hints(self) -> Iterator[str]:
        """What may be behind an exception of the environment's."""
        experiment = self._experiment
        if experiment.env.action_space or any(b.action_space for b in experiment.blocks.values()):
            yield "\n  Its actions are from the YAML's action_space, in place of any of its own."

    def _discover(self, variant: EnvVariant) -> Discovered:
        with self._copy(variant) as adapter:
            return discover(self._experiment, adapter, self._seed, variant.setting)

    def _see_more_episodes(self, adapter: EnvAdapter) -> None:
        """A number may be drawn once an episode, and then only more resets show its range."""
        deadline = time.monotonic() + SMOKE_TEST_SECONDS
        for seed in range(self._seed + 1, self._seed + 1 + _MORE_RESETS):
            is_needed = any(each.has_constant_within_wide_bounds() for each in self._seen.values())
            if not is_needed or time.monotonic() > deadline:
                return
            play = RandomPlay(self._experiment, self._layout, adapter, seed)
            for name, timesteps in next(iter(play)).items():
                self._seen[name].add(timesteps, play.env.env_batch)

    def _rows_per_step(self, adapter: EnvAdapter) -> Counter[str]:
        layout, rows = self._layout, self._smoke_test(adapter, SMOKE_TEST_STEPS)
        numbers = sum(layout.policies[name].size * count for name, count in rows.items())
        if numbers * self._experiment.batch_size > _LARGE_BATCH:
            # The plan may refuse it, and agents may leave or arrive later in an episode.
            rows = self._smoke_test(adapter, _LONG_SMOKE_TEST)
        return Counter(rows)

    def _smoke_test(self, adapter: EnvAdapter, steps: int) -> dict[str, float]:
        """Each policy's mean rows a step. A lenient run gives up a mask of the wrong shape."""
        while True:
            try:
                return self._play(adapter, steps)
            except MaskShapeError as error:
                if self._experiment.env.requires_mask:
                    raise
                if not self._experiment.env.is_lenient:
                    raise EnvError(
                        f"{error} If {self._layout.mask_key} is no mask, write "
                        "env.action_mask: false."
                    ) from None
                note = f"{error} So it is not applied. Write env.action_mask: false."
                self._layout.notes.append(note)
                self._layout.change(error.policy, masked=False)

    def _play(self, adapter: EnvAdapter, steps: int) -> dict[str, float]:
        layout, deadline = self._layout, time.monotonic() + SMOKE_TEST_SECONDS
        play, rows = RandomPlay(self._experiment, layout, adapter, self._seed), Counter[str]()
        stats = play.env.episode_stats
        for taken, polled in enumerate(play):
            if taken == steps or (taken and time.monotonic() > deadline):
                break
            self._rewards.add(play, polled)
            self._masks.add(play)
            for name, timesteps in polled.items():
                acting = np.flatnonzero(timesteps.step_types <= NEXT)
                rows[name] += len(acting)
                if taken < SMOKE_TEST_STEPS:
                    self._seen[name].add(timesteps, play.env.env_batch)
                    if name in layout.with_bytes and not (
                        layout.policies[name].pixel_scaler.holds(timesteps.observations)
                    ):
                        layout.with_bytes.remove(name)
                if len(acting) and self._experiment.settings_of(name).model.custom:
                    layout.examples.setdefault(name, timesteps.take(acting[:_EXAMPLE_ROWS]))
        self._info_keys |= stats.infos.sums.keys()
        return {name: count / stats.env_steps for name, count in rows.items() if count}

    def _unseen_infos(self) -> dict[str, tuple[str, str]]:
        """For each setting that names an info which has not been seen: the metric, and the key."""
        experiment, unseen = self._experiment, {}
        for setting, block in (
            ("score", experiment.score),
            ("curriculum.metric", experiment.curriculum),
        ):
            metric = block.metric if block else ""
            if (key := info_key(metric)) and key not in self._info_keys:
                unseen[setting] = metric, key
        return unseen

    def _look_for_infos(self, variant: EnvVariant) -> None:
        """Play on for an info that a setting names, which may come only as an episode ends."""
        if not self._unseen_infos():
            return
        deadline = time.monotonic() + SMOKE_TEST_SECONDS
        with self._copy(variant) as adapter:
            play = RandomPlay(self._experiment, self._layout, adapter, self._seed)
            stats = play.env.episode_stats
            for _ in islice(play, _LONG_SMOKE_TEST):
                self._info_keys |= stats.infos.sums.keys()
                has_played_enough = len(stats.episodes) >= _INFO_SEARCH_EPISODES
                if has_played_enough or not self._unseen_infos() or time.monotonic() > deadline:
                    return

    def _unseen_metrics(self) -> Iterator[str]:
        for setting, (metric, key) in self._unseen_infos().items():
            if close := difflib.get_close_matches(key, self._info_keys, n=1):
                hint = f"Did you mean {metric.removesuffix(key)}{close[0]}?"
            else:
                seen = ", ".join(sorted(self._info_keys)[:_MAX_INFOS_LISTED]) or "no number"
                hint = f"They have had {seen}. The run fails if it does not appear."
            yield f"{setting} is {metric}, but no info has had {key} so far. {hint}"


def _bytes_per_env(experiment: Experiment, layout: EnvLayout, copies: int = 4) -> int:
    """tracemalloc sees Python's and NumPy's memory. Native code's shows only in resident size."""
    was_tracing, machine = tracemalloc.is_tracing(), Machine()
    tracemalloc.start()
    try:
        traced, resident = tracemalloc.get_traced_memory()[0], machine.resident_memory()
        envs = make_envs(experiment, range(copies), EnvVariant(experiment.stage_count - 1))
        with closing(MultiAgentVectorEnv(envs, layout, experiment)) as vector_env:
            for index in range(copies):
                vector_env.reset(index, index)
            traced = tracemalloc.get_traced_memory()[0] - traced
            resident = machine.resident_memory() - resident - tracemalloc.get_tracemalloc_memory()
    finally:
        if not was_tracing:
            tracemalloc.stop()
    return max(traced, resident - _ALLOCATOR_NOISE, 0) // copies
