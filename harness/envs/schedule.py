"""Builds copies of the environment, and changes their arguments between episodes.

An episode's arguments are `env.args`, then the curriculum's stage, then the draws of
`env.randomize`, and last any that are pinned, as `evaluation.args` are.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.config import Experiment
from harness.config.document import leaves
from harness.envs import factory
from harness.envs.adapters import EnvAdapter
from harness.envs.arguments import EnvConfig, SetTask

Args = dict[str, Any]
MAX_PROBED_CHOICES = 8


@dataclass(frozen=True)
class EnvVariant:
    """A stage of the curriculum, with some arguments pinned."""

    stage: int = 0
    pinned: Args = field(default_factory=dict)
    setting: str = "env.args"
    """What a message about it names."""


@dataclass
class _Copy:
    adapter: EnvAdapter
    args: Args
    rng: random.Random
    episodes: int
    """How many it has begun, with those of the copies that it has replaced."""


class EnvSchedule:
    """The copies of one worker. Each has the worker's index, and an index of its own."""

    def __init__(
        self,
        experiment: Experiment,
        variant: EnvVariant | None = None,
        worker_index: int = 0,
        runners: int = 0,
        *,
        all_worlds: bool = False,
        cycle: int = 1,
    ) -> None:
        """Without `all_worlds`, a batched environment is asked for one world, if `num_envs` can.

        `cycle` is described in EnvLayout.
        """
        self._cycle = cycle
        self._wants_one_world = experiment.env.batched is True and not all_worlds
        variant = variant or EnvVariant()
        self._experiment, self._worker_index, self._runners = experiment, worker_index, runners
        self.stage, self._pinned = variant.stage, variant.pinned
        self.base_args = experiment.env.args
        self.on_rebuilt: Callable[[EnvAdapter], None] = lambda _: None
        """The vector environment calls it once a new copy has taken an old one's place."""
        stages = experiment.curriculum.stages if experiment.curriculum else []
        self._task_keys = {key for stage in stages for key in stage.args}
        self._task_keys |= {name.partition(".")[0] for name in experiment.env.randomize}
        self._copies: dict[int, _Copy] = {}

    def make(self, index: int, seed: int = 0, after: int = 0) -> EnvAdapter:
        """A new copy that goes on `after` so many episodes, with the seed's draw of arguments."""
        return self._build(index, self.args(rng := random.Random(seed)), rng, after)

    def args(self, rng: random.Random) -> Args:
        curriculum = self._experiment.curriculum
        staged = curriculum.stages[self.stage].args if curriculum else {}
        return merged(self.base_args, staged, _drawn(self._experiment, rng), self._pinned)

    def begin_stage(self, stage: int) -> None:
        """The running episodes end as they began."""
        self.stage = stage
        for each in self._copies.values():
            each.adapter.is_outdated = True

    def before_episode(
        self, adapter: EnvAdapter, seed: int | None
    ) -> tuple[EnvAdapter, int | None]:
        """The same copy or a new one, with the next episode's arguments, and a seed for it."""
        index, adapter.is_outdated = adapter.config.vector_index, False
        current = self._copies[index]
        if seed is not None:
            current.rng = random.Random(seed)
        args = self.args(current.rng)
        changed = {key for key in args if key not in current.args or current.args[key] != args[key]}
        # set_task cannot take an argument back to the constructor's default.
        if current.args.keys() <= args.keys() and (
            not changed or changed <= SetTask(adapter, args, self._task_keys).call()
        ):
            current.args, current.episodes = args, current.episodes + 1
            return adapter, seed
        adapter.close()
        seed = current.rng.randrange(2**31) if seed is None else seed
        adapter = self._build(index, args, current.rng, current.episodes)
        self._copies[index].episodes += 1
        return adapter, seed

    def advice(self, adapter: EnvAdapter) -> str:
        """On its `set_task`, for an argument that the copy has not read."""
        args = self._copies[adapter.config.vector_index].args
        return SetTask(adapter, args, self._task_keys).advice()

    def _build(self, index: int, args: Args, rng: random.Random, after: int) -> EnvAdapter:
        one_world = {"num_envs": 1} if self._wants_one_world and "num_envs" in args else {}
        config = EnvConfig(args | one_world, self._worker_index, index, self._runners)
        adapter = factory.make(self._experiment.env, config, self._task_keys & args.keys())
        if self._experiment.curriculum or self._experiment.env.randomize:
            set_task = SetTask(adapter, args, self._task_keys)
            if set_task.try_out():
                adapter.close()
                return self._build(index, args, rng, after)
            adapter.schedule, self._copies[index] = self, _Copy(adapter, args, rng, after)
            set_task.call()  # The constructor may have left some arguments to set_task.
        for _ in range(after % self._cycle):
            adapter.skip_episode()
        return adapter


def make_envs(
    experiment: Experiment, indices: Sequence[int], variant: EnvVariant | None = None
) -> list[EnvAdapter]:
    return list(map(EnvSchedule(experiment, variant).make, indices))


def merged(*layers: Mapping[str, Any]) -> Args:
    """Each layer over those before it, block by block."""
    result: Args = {}
    for layer in layers:
        for key, value in layer.items():
            are_blocks = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if are_blocks else value
    return result


def nested(path: str, value: Any) -> Args:
    first, dot, rest = path.partition(".")
    return {first: nested(rest, value) if dot else value}


def training_variants(experiment: Experiment) -> list[EnvVariant]:
    """Each stage, and each end of each random range, with every random argument pinned."""
    drawn = _drawn(experiment, random.Random(0))
    variants = [EnvVariant(0, drawn, "env.randomize" if drawn else "env.args")]
    if experiment.curriculum:
        stages = range(experiment.stage_count)
        variants = [EnvVariant(stage, drawn, f"curriculum.stages.{stage}") for stage in stages]
    for name, distribution in experiment.env.randomize.items():
        for value in (distribution.options or distribution.bounds or ())[:MAX_PROBED_CHOICES]:
            setting = f"env.randomize.{name} at {value!r:.40}"
            variants.append(EnvVariant(0, merged(drawn, nested(name, value)), setting))
    return variants


def evaluation_variant(
    experiment: Experiment, stage: int, changes: Args | None = None
) -> EnvVariant:
    setting = "evaluation.args" if experiment.evaluation.args and not changes else "env.args"
    return EnvVariant(stage, merged(experiment.evaluation.args, changes or {}), setting)


def without_draws(experiment: Experiment, variant: EnvVariant) -> EnvVariant:
    """The variant with the same arguments in every episode."""
    pinned = merged(_drawn(experiment, random.Random(0)), variant.pinned)
    return EnvVariant(variant.stage, pinned, variant.setting)


def fixed_args(experiment: Experiment, variant: EnvVariant) -> dict[str, Any]:
    """The arguments that are not drawn, by their dotted names."""
    args = leaves(EnvSchedule(experiment, variant).args(random.Random(0)))
    drawn = experiment.env.randomize.keys() - dict(leaves(variant.pinned))
    return {name: value for name, value in args if name not in drawn}


def _drawn(experiment: Experiment, rng: random.Random) -> Args:
    return merged(
        *(nested(name, each.draw(rng)) for name, each in experiment.env.randomize.items())
    )
