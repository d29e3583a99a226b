"""Chooses how each policy acts and learns, with a reason for each choice."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from gymnasium import spaces

from harness.errors import HardwareError
from harness.hardware import Inventory
from harness.models.recurrent import MAX_FUSED_POLICIES
from harness.models.spec import POLICY
from harness.plan.resources import Choice, runners_on_gpu
from harness.plan.trial import FastPaths, TrialSpec
from harness.wording import listed, plural

MAX_WEIGHTS_ON_CPU = {"torch": 200_000, "tensorflow": 100_000}
"""Above this, the arithmetic outweighs a framework's overhead, and a lone policy gains nothing."""
MAX_SEQUENCE = 64
"""ONNX Runtime unrolls a recurrent layer, so its program grows with the sequence."""
MUCH_WORK = 50_000_000
"""Multiplications in a forward pass. ONNX Runtime does fewer before a GPU would have answered."""
WORK_OF_A_PASS = 2_000_000
"""The multiplications that take as long as encoding and acting for one more policy."""
_OFF = "resources.fast_paths is false"


@dataclass(frozen=True)
class Chooser:
    spec: TrialSpec
    inventory: Inventory
    has_imported_framework: bool
    """True if the user's code imported the framework, which the trial must then seed."""

    def choose(self) -> tuple[FastPaths, list[Choice]]:
        spec, policies = self.spec, list(self.spec.layout.policies)
        why_on_host = self._why_sampled_on_host()
        places = {name: self._place_to_act(name, not why_on_host) for name in policies}
        on_gpu = frozenset(name for name, (is_on_gpu, _) in places.items() if is_on_gpu)
        alike = self._alike([name for name in policies if self._may_stack(name, not why_on_host)])
        stacks = tuple(each for each in alike if len(each) > 1)
        sizes = dict.fromkeys(policies, 1) | {name: len(each) for each in stacks for name in each}
        in_framework = {name: self._why_in_framework(name, sizes[name]) for name in policies}
        has_custom = spec.experiment.has_custom_model or self._needs_rllib
        as_floats = {
            name: self._why_floats(not why_on_host)
            for name in policies
            if name in spec.layout.with_bytes
        }
        paths = FastPaths(
            stacks,
            learning_in_onnx=frozenset(name for name, why in in_framework.items() if not why),
            acting_together=self._groups([each for each in alike if self._may_join(each, on_gpu)]),
            acting_on_gpu=on_gpu,
            keeping_bytes=frozenset(name for name, reason in as_floats.items() if not reason),
            samples_on_gpu=not why_on_host,
            compiles_on_gpu=spec.has_fast_paths and bool(spec.plan.gpus),
            needs_rllib=self._needs_rllib,
            needs_framework=self.has_imported_framework or any(in_framework.values()),
            runners_need_framework=self.has_imported_framework or bool(on_gpu) or has_custom,
        )
        choices = self._by_policy("acting", {n: self._acting(n, *places[n]) for n in policies})
        learning = filter(spec.experiment.learns, policies)
        choices += self._by_policy(
            "update", {n: self._update(n, paths, sizes[n], in_framework[n]) for n in learning}
        )
        images = {
            name: ("float32", why) if why else ("bytes", "they are scaled where the network is")
            for name, why in as_floats.items()
        }
        choices += self._by_policy("images", images)
        if (worlds := spec.layout.worlds) and worlds.is_on_gpu:
            where = "copied to the host" if why_on_host else "stay on the GPU"
            choices.append(Choice("observations", where, why_on_host or "the environment is there"))
        return paths, choices

    def _by_policy(self, what: str, found: dict[str, tuple[str, str]]) -> list[Choice]:
        names = defaultdict(list)
        for name, choice in found.items():
            names[choice].append(name)
        choices = []
        for (value, reason), own in names.items():
            label = f", for {listed(own)}" if len(own) < len(self.spec.layout.policies) else ""
            choices.append(Choice(what, value + label, reason))
        return choices

    @property
    def _needs_rllib(self) -> bool:
        callbacks = self.spec.experiment.rllib.callbacks.callbacks_class
        return bool(callbacks) or self.spec.plan.sampler == "rllib"

    # Learning

    def _why_in_framework(self, name: str, stack_size: int) -> str | None:
        """None if it learns in ONNX Runtime."""
        spec, experiment = self.spec, self.spec.experiment
        settings, most = experiment.settings_of(name), MAX_WEIGHTS_ON_CPU[experiment.framework]
        if settings.model.custom:
            return "the model is custom"
        if self._needs_rllib:
            return "RLlib's sampler, callbacks and connectors use the framework's model"
        network = spec.network_of(name)
        reasons = {
            _OFF: not spec.has_fast_paths,
            "its weights stay on the GPU": spec.plan.gpus,
            "it has convolutions": network.towers[POLICY].conv_encoders,
            "eager_tracing is off": not experiment.rllib.framework.eager_tracing,
            "training.precision is bfloat16, which most CPUs are slower in": (
                settings.training.precision != "float32"
            ),
            f"model.max_seq_len is over {MAX_SEQUENCE}": network.state_size
            and settings.model.max_seq_len > MAX_SEQUENCE,
            f"it has over {most:,} weights": stack_size == 1 and network.weight_count > most,
        }
        return next(filter(reasons.get, reasons), None) if settings.trainable else None

    def _may_stack(self, name: str, samples_on_gpu: bool) -> bool:
        spec, settings = self.spec, self.spec.experiment.settings_of(name)
        if settings.model.custom or self._needs_rllib or samples_on_gpu:
            return False
        has_convolutions = spec.network_of(name).towers[POLICY].conv_encoders
        return spec.has_fast_paths and settings.trainable and not has_convolutions

    def _alike(self, names: list[str]) -> list[tuple[str, ...]]:
        """Stacks, and lone policies. Those with far fewer rows would be mostly padding."""

        def fits(stack: tuple[str, ...], own: tuple[str, ...]) -> bool:
            rows = [self.spec.layout.policies[each[0]].rows_per_step for each in (stack, own)]
            return max(rows) <= 2 * min(rows)

        return self._merged([(name,) for name in names], fits)

    def _merged(
        self, parts: list[tuple[str, ...]], fits: Callable[[tuple[str, ...], tuple[str, ...]], bool]
    ) -> list[tuple[str, ...]]:
        """Each part joins the first before it that it is like, and fits."""
        merged: list[tuple[str, ...]] = []
        for part in parts:
            for place, each in enumerate(merged):
                if self._are_alike(each[0], part[0]) and fits(each, part):
                    merged[place] += part
                    break
            else:
                merged.append(part)
        return merged

    def _are_alike(self, *names: str) -> bool:
        first, second = (
            (p.size, p.critic_inputs, p.masked, p.env_observations.space, p.actions.space)
            for p in map(self.spec.layout.policies.__getitem__, names)
        )
        ours, theirs = map(self.spec.experiment.settings_of, names)
        return ours == theirs and first == second

    def _update(self, name: str, paths: FastPaths, size: int, why: str | None) -> tuple[str, str]:
        spec, is_torch = self.spec, self.spec.experiment.framework == "torch"
        reasons = [f"{size} like policies learn as one"] if size > 1 else []
        if not why:
            alone = "a small network is faster on the CPU as one program"
            return "ONNX Runtime", reasons[0] if reasons else alone
        value = "PyTorch" if is_torch else "TensorFlow"
        is_hosted = spec.experiment.settings_of(name).model.custom or paths.needs_rllib
        if paths.compiles_on_gpu and not is_hosted:
            if is_torch:
                value += ", as a CUDA graph"
            elif spec.network_of(name).state_size and size <= MAX_FUSED_POLICIES:
                value += ", with cuDNN"
            elif spec.experiment.rllib.framework.eager_tracing:
                value += ", with XLA"
        return value, ", and ".join([*reasons, why])

    # Acting

    def _groups(self, stacks: list[tuple[str, ...]]) -> tuple[tuple[str, ...], ...]:
        """Stacks with unlike rows act as one too, if the padding costs less than another pass."""

        def work(names: tuple[str, ...]) -> float:
            rows = len(names) * max(map(self._rows_in_a_pass, names))
            return rows * self.spec.network_of(names[0]).towers[POLICY].multiplications

        groups = self._merged(stacks, lambda a, b: work(a + b) < work(a) + work(b) + WORK_OF_A_PASS)
        return tuple(each for each in groups if len(each) > 1)

    def _rows_in_a_pass(self, name: str) -> int:
        layout = self.spec.layout
        copies = layout.worlds.count if layout.worlds else self.spec.plan.envs_per_runner
        return max(1, round(copies * layout.policies[name].rows_per_step))

    def _may_join(self, stack: tuple[str, ...], on_gpu: frozenset[str]) -> bool:
        """Where agents take turns, most of the stack would have no row."""
        experiment, policy = self.spec.experiment, self.spec.layout.policies[stack[0]]
        is_barred = experiment.self_play or experiment.env.is_external or on_gpu.intersection(stack)
        return policy.rows_per_step >= 0.5 and not is_barred

    def _acting(self, name: str, is_on_gpu: bool, reason: str) -> tuple[str, str]:
        spec = self.spec
        is_shared = spec.experiment.settings_of(name).model.custom or spec.plan.sampler == "rllib"
        has_one_model = spec.experiment.framework == "tensorflow" and not spec.plan.env_runners
        if spec.plan.gpus and is_shared and has_one_model and not is_on_gpu:
            return "with the learner", "users' code may count on TensorFlow having one model"
        return "GPU" if is_on_gpu else "CPU", reason

    def _place_to_act(self, name: str, samples_on_gpu: bool) -> tuple[bool, str]:
        """Whether it is the GPU, and why."""
        spec, asked = self.spec, self.spec.experiment.resources.act_on
        obstacle = self._why_not_on_gpu()
        if asked == "gpu" and obstacle:
            raise HardwareError(
                f"resources.act_on is gpu, but {obstacle}.\n  Fix: --set resources.act_on=auto"
            )
        if asked != "auto":
            return asked == "gpu", "as set"
        if samples_on_gpu:
            return True, "the environment is there"
        if not spec.plan.gpus or not spec.has_fast_paths:
            return False, _OFF if spec.plan.gpus else "so is the learner"
        if spec.experiment.settings_of(name).model.custom:
            return False, "a custom model's size is unknown; resources.act_on: gpu moves it"
        rows, tower = self._rows_in_a_pass(name), spec.network_of(name).towers[POLICY]
        kind = "convolutions" if tower.conv_encoders else "attention" if tower.attention else None
        work = f"{kind or 'a dense network'} on {plural(rows, 'row')} a step"
        if rows * tower.multiplications < MUCH_WORK:
            return False, f"{work}: too little to be worth the trip to the GPU"
        return not obstacle, f"{work} would suit the GPU, but {obstacle}" if obstacle else work

    def _why_not_on_gpu(self) -> str | None:
        plan, inventory = self.spec.plan, self.inventory
        room = runners_on_gpu(inventory, plan.gpus)
        reasons = {
            "RLlib's sampler acts by itself": plan.sampler == "rllib",
            "the runners may be on other machines": plan.env_runners and inventory.nodes,
            "runners cannot share a GPU that trials share": plan.env_runners and plan.gpus < 1,
            f"memory has room for {room} runners there, not {plan.env_runners}; lower "
            "resources.env_runners": plan.env_runners > room,
        }
        return next(filter(reasons.get, reasons), None)

    # Sampling

    def _why_floats(self, samples_on_gpu: bool) -> str | None:
        spec, layout = self.spec, self.spec.layout
        has_critic = any(each.critic_inputs for each in layout.policies.values())
        reasons = {
            _OFF: not spec.has_fast_paths,
            "env.normalize is on; as bytes they take a quarter": spec.experiment.env.normalize,
            "they are encoded on the GPU": samples_on_gpu,
            "a central critic reads them": has_critic and not layout.state,
            "only the columnar sampler keeps bytes": spec.plan.sampler == "rllib"
            or spec.experiment.env.is_external,
        }
        return next(filter(reasons.get, reasons), None)

    def _why_sampled_on_host(self) -> str | None:
        spec, experiment, layout = self.spec, self.spec.experiment, self.spec.layout
        if not (layout.worlds and layout.worlds.is_on_gpu):
            return "the environment is not on the GPU"
        policies = layout.policies.values()
        models = [experiment.settings_of(name).model for name in layout.policies]
        reasons = {
            _OFF: not spec.has_fast_paths,
            "the learner is not PyTorch on the GPU": experiment.framework != "torch"
            or not spec.plan.gpus,
            "resources.act_on is cpu": experiment.resources.act_on == "cpu",
            "the batch comes in pieces": spec.plan.env_runners
            or experiment.rllib.env_runners.rollout_fragment_length,
            "a model is custom": any(each.custom for each in models),
            "a policy is scripted or frozen": layout.fixed
            or any(map(experiment.is_frozen, layout.policies)),
            "there are stacked frames": any(each.frames for each in policies),
            "state() is not a Box": layout.state and not isinstance(layout.state.space, spaces.Box),
            "a space is nested, or its observations are not a Box": not all(
                isinstance(each.observations.space, spaces.Box) and _is_plain(each.actions.space)
                for each in policies
            ),
        }
        return next(filter(reasons.get, reasons), None)


def _is_plain(actions: spaces.Space[object]) -> bool:
    is_continuous = isinstance(actions, spaces.Box) and actions.low.dtype.kind == "f"
    return is_continuous or isinstance(actions, spaces.Discrete | spaces.MultiDiscrete)
