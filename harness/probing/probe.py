"""Runs an environment briefly, to learn its agents and spaces and to catch its faults early."""

import time
import tracemalloc
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np

from harness import usercode
from harness.config import Experiment
from harness.config.score import info_key
from harness.envs.adapters import ALL, EnvAdapter, SingleAgentAdapter
from harness.envs.batched.adapter import OneWorldAdapter
from harness.envs.layout import EnvLayout, PolicyMapping, WorldsLayout, fit_layers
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
from harness.plan.sampling import MAX_ENVS
from harness.probing import action_scale, discovery
from harness.probing.autoreset import find_autoreset
from harness.probing.bounds import SeenRanges
from harness.probing.critic_inputs import CriticInputs
from harness.probing.history import with_history
from harness.probing.masks import MaskChecks
from harness.probing.random_play import Player, Polled, RandomPlay
from harness.probing.rewards import RewardChecks
from harness.probing.running_statistics import refuse_running_statistics
from harness.probing.timing import Timing
from harness.probing.unread_args import UnreadArgs, play_until_read
from harness.spaces.masks import MaskShapeError
from harness.spaces.structure import leaf_values
from harness.wording import closest, listed

STEPS, LONG_STEPS, SECONDS = 30, 5000, 2.0
_LARGE_BATCH = 1 << 28
"""If a batch would hold more numbers, its rows are counted over LONG_STEPS."""
_INFO_SEARCH_EPISODES, _MAX_INFOS_LISTED = 3, 20
_ALLOCATOR_NOISE = 4 << 20
_EXAMPLE_ROWS, _AGENTS_A_STEP, _MORE_RESETS = 4, 8, 12
_RAISED = "The environment raised an exception."


def probe_env(experiment: Experiment, only: EnvVariant | None = None) -> EnvLayout:
    """A layout for all the arguments that training and its evaluations use, or for one variant."""
    if experiment.env.is_external:
        layout = CriticInputs(experiment, discovery.declared_layout(experiment), []).layout()
    else:
        with usercode.user_code_errors(_RAISED):
            with closing(_Probe(experiment)) as probe:
                layout = probe.run(only)
            layout = with_history(experiment, layout, only or EnvVariant())
            if (copies := experiment.resources.envs_per_runner) != "auto" and copies > MAX_ENVS:
                layout = replace(layout, env_bytes=_bytes_per_env(experiment, layout))
    fit_layers(experiment, layout)
    return replace(layout, refusals=list(dict.fromkeys(layout.refusals)))


class _Probe:
    """It has one copy of the environment at a time."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._unread_args = experiment, UnreadArgs(experiment)
        self._open: tuple[EnvVariant, EnvAdapter] | None = None
        self._info_keys: set[str] = set()

    def run(self, only: EnvVariant | None) -> EnvLayout:
        experiment, timing, resident = self._experiment, Timing(), Machine().resident_memory()
        training = [without_draws(experiment, only)] if only else training_variants(experiment)
        stages = {0, experiment.stage_count - 1} if experiment.evaluation.args and not only else ()
        evaluation = [without_draws(experiment, evaluation_variant(experiment, n)) for n in stages]
        found = list(map(self._discover, training))
        discovery.refuse_changed_spaces([*found, *map(self._discover, evaluation)])
        mapping = PolicyMapping.of(experiment, found[0].agents)
        lacks_policy = set(mapping.patterns) - set(map(mapping.policy_of, found[0].agents))
        if only and lacks_policy and (experiment.curriculum or experiment.evaluation.args):
            found[:0] = map(self._discover, training_variants(experiment))
        layout = self._layout = discovery.make_layout(experiment, found)
        layout.with_bytes.update(name for name, p in layout.policies.items() if p.pixels.size)
        self._ranges = {name: SeenRanges(each) for name, each in layout.policies.items()}
        self._masks, self._rewards = MaskChecks(layout), RewardChecks(layout)

        with self._player(training[0]) as player:
            action_scale.settle(player)
        rows, worlds, critic_inputs = Counter[str](), None, CriticInputs(experiment, layout, found)
        for variant in training:
            with self._player(variant, timing) as player:
                rows |= self._rows_per_step(player)
                self._see_more_resets(player)
                if not only:
                    self._rewards.settle(player)
                critic_inputs.look_at(player)
                refuse_running_statistics(player)
                play_until_read(player.play(), (adapter := player.adapter).config.unread)
                if isinstance(adapter, OneWorldAdapter):
                    mode = "auto" if only else find_autoreset(experiment, adapter, layout.refusals)
                    worlds = WorldsLayout(adapter.worlds.count, adapter.worlds.is_on_gpu, mode)
        for variant in evaluation:
            with self._player(variant) as player:
                self._smoke_test(player, STEPS)
        for name, ranges in self._ranges.items():
            layout.change(name, rows_per_step=rows.get(name, 1.0))
            layout.notes.extend(ranges.warnings(name, normalize=experiment.env.normalize))
        with self._player(training[-1]) as player:
            self._masks.settle(player)
            unseen_metrics = [] if only else list(self._unseen_metrics(player))
        layout.refusals.extend(discovery.unlike_mask_orders(layout, found[-1]))
        grown = max(0, Machine().resident_memory() - resident)
        self.close()
        self._unread_args.report(layout, only)
        layout.notes.extend(unseen_metrics)
        return replace(
            critic_inputs.layout(),
            worlds=worlds,
            is_single_agent=isinstance(adapter, SingleAgentAdapter),
            reward_wait=self._rewards.wait,
            process_bytes=grown,
            step_seconds=timing.step_seconds / (worlds.count if worlds else 1),
            episode_steps=timing.episode_steps,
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
            with usercode.user_code_errors(_RAISED):
                if not (self._open and self._open[0] is variant):
                    self.close()
                    schedule = EnvSchedule(self._experiment, variant, all_worlds=True)
                    self._open = variant, schedule.make(0)
                yield self._open[1]
        except ConfigError as error:
            if variant.setting == "env.args":
                raise
            raise ConfigError(f"With {variant.setting}: {error}") from error.__cause__

    @contextmanager
    def _player(self, variant: EnvVariant, timing: Timing | None = None) -> Iterator[Player]:
        with self._copy(variant) as adapter:
            yield Player(self._experiment, self._layout, adapter, timing)

    def _discover(self, variant: EnvVariant) -> discovery.Discovered:
        with self._copy(variant) as adapter:
            return discovery.discover(self._experiment, adapter, variant.setting)

    def _rows_per_step(self, player: Player) -> Counter[str]:
        rows = self._smoke_test(player, STEPS)
        numbers = sum(self._layout.policies[name].size * count for name, count in rows.items())
        if numbers * self._experiment.batch_size > _LARGE_BATCH:
            # The plan may refuse it, and agents may leave or arrive later in an episode.
            rows = self._smoke_test(player, LONG_STEPS)
        return Counter(rows)

    def _smoke_test(self, player: Player, steps: int) -> dict[str, float]:
        """Each policy's mean rows a step. A lenient run gives up a mask of the wrong shape."""
        play, rows, taken = player.play(), Counter[str](), 0
        try:
            for taken, polled in enumerate(play.up_to(steps, SECONDS), 1):
                self._rewards.add(play, polled)
                self._masks.add(play)
                if taken <= STEPS:
                    self._see_inputs(play, polled)
                rows.update({n: int((t.step_types <= NEXT).sum()) for n, t in polled.items()})
        except MaskShapeError as error:
            if self._experiment.env.requires_mask:
                raise
            if not self._experiment.env.is_lenient:
                fix = f"If {self._layout.mask_key} is no mask, write env.action_mask: false."
                raise EnvError(f"{error} {fix}") from None
            note = f"{error} So it is not applied. Write env.action_mask: false."
            self._layout.notes.append(note)
            self._layout.change(error.policy, masked=False)
            return self._smoke_test(player, steps)
        self._info_keys |= play.stats.infos.sums.keys()
        return {name: count / taken for name, count in rows.items() if count}

    def _see_inputs(self, play: RandomPlay, polled: Polled) -> None:
        layout, batch = self._layout, play.env.env_batch
        infos = batch.last_infos(0)
        for name, timesteps in polled.items():
            policy, mask_likes = layout.policies[name], self._masks.likely[name]
            acting = np.flatnonzero(timesteps.step_types <= NEXT)
            for slot in timesteps.slots[acting[:_AGENTS_A_STEP]].tolist():
                agent, observation = batch.agent_in_slot(name, slot)
                for path, value in leaf_values(policy.env_observations.space, observation):
                    flat = np.array(value, np.float64).ravel()
                    self._ranges[name].add(agent, path, flat)
                    mask_likes.add_field(path, flat)
                mask_likes.add_info(infos.get(agent))
            mask_likes.add_info(infos.get(ALL), len(timesteps.slots))
            if name in layout.with_bytes and not policy.pixel_scaler.holds(timesteps.observations):
                layout.with_bytes.remove(name)
            if len(acting) and self._experiment.settings_of(name).model.custom:
                layout.examples.setdefault(name, timesteps.take(acting[:_EXAMPLE_ROWS]))

    def _see_more_resets(self, player: Player) -> None:
        """A number may be drawn once an episode, and then only more resets show its range."""
        deadline = time.monotonic() + SECONDS
        for seed in range(1, 1 + _MORE_RESETS):
            is_needed = any(r.has_constant_within_wide_bounds() for r in self._ranges.values())
            if is_needed and time.monotonic() < deadline:
                self._see_inputs(play := player.play(seed), next(iter(play)))

    def _unseen_metrics(self, player: Player) -> Iterator[str]:
        """Play on for each info that a setting names, which may come only as an episode ends."""
        experiment, seen = self._experiment, self._info_keys
        blocks = {"score": experiment.score, "curriculum.metric": experiment.curriculum}
        for setting, block in blocks.items():
            if not (block and (key := info_key(block.metric))) or key in seen:
                continue
            for _ in (play := player.play()).up_to(LONG_STEPS, SECONDS, _INFO_SEARCH_EPISODES):
                seen |= play.stats.infos.sums.keys()
                if key in seen:
                    break
            else:
                others = listed(sorted(seen), _MAX_INFOS_LISTED) or "no number"
                hint = f"They have had {others}. The run fails if it does not appear."
                if close := closest(key, seen):
                    hint = f"Did you mean {block.metric.removesuffix(key)}{close}?"
                yield f"{setting} is {block.metric}, but no info has had {key} so far. {hint}"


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
