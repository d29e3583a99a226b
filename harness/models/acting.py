"""Acts with the built-in network: for one policy, or for a stack's in one forward pass."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from harness.envs.vector.global_state import GLOBAL_STATE
from harness.envs.vector.timestep import MEMBER, OBS
from harness.models.actor import ActionSampler, ActorOutput, Extras
from harness.models.network import ForwardPass, Lengths, longest_lists, places_to_read
from harness.models.onnx.device import OnnxDevice, export
from harness.models.ops import Array, Device, Inputs, Ops
from harness.models.spec import POLICY, NetworkSpec
from harness.runs.checkpoint import Arrays
from harness.spaces.masks import MASK
from harness.spaces.pixels import PIXELS

LOGITS = "logits"
_ONE_STEP = Lengths()


class BuiltInModel:
    """On the CPU it runs in ONNX Runtime, and needs no framework."""

    def __init__(self, spec: NetworkSpec, policies: int = 1, device: Device | None = None) -> None:
        self.spec, self.policies, self.device = spec, policies, device or OnnxDevice()
        shapes = spec.matrix_shapes.items()
        self._host = {key: np.zeros((policies, *shape), np.float32) for key, shape in shapes}
        self._weights: dict[str, Array] = self._host

    def member(self, index: int) -> "BuiltInModel":
        """One of a stack's policies on the CPU, whose weights it shares."""
        member = BuiltInModel(self.spec)
        member._host = {key: each[index : index + 1] for key, each in self._host.items()}
        return member

    def set_weights(self, weights: Arrays) -> None:
        for ours, theirs in zip(self._host.values(), self.spec.in_order(weights), strict=True):
            ours[:] = theirs.reshape(ours.shape)
        if isinstance(self.device, OnnxDevice) and self.spec.towers[POLICY].conv_encoders:
            # Convolutions are twice as fast with constant weights, which pays for a new program.
            self.device, self._weights = OnnxDevice(self._host), {}
        else:
            self._weights = {key: self.device.upload(each) for key, each in self._host.items()}

    def make_actor(self, rng: np.random.Generator) -> "BuiltInActor":
        return BuiltInActor(self, ActionSampler(self.spec.spaces.actions, rng))

    def forward(self, inputs: Inputs, lengths: Lengths = _ONE_STEP) -> dict[str, Array]:
        """One step, from the device's arrays to the LOGITS and the next state, by its keys."""
        return self.device.run(self._forward, {**inputs, **self._weights}, lengths)

    def to_onnx(self, path: Path) -> None:
        spec = self.spec
        state = {f"state_in_{index}": key for index, key in enumerate(spec.state_keys)}

        def program(ops: Ops, given: Inputs) -> dict[str, Array]:
            inputs = dict(given)
            for name, key in ({"rows": OBS} | state).items():
                inputs[key] = ops.reshape(given[name], (1, -1, given[name].shape[-1]))
            if size := spec.critic_inputs:
                inputs[GLOBAL_STATE] = ops.pad(0 * inputs[OBS][..., :1], 0, size - 1)
            names = [LOGITS, *(name.replace("_in_", "_out_") for name in state)]
            outputs = zip(names, self._forward(ops, inputs, Lengths()).values(), strict=True)
            return {name: ops.reshape(each, (-1, each.shape[-1])) for name, each in outputs}

        widths = {"rows": spec.spaces.size} | dict.fromkeys(state, spec.state_size)
        path.write_bytes(export(program, widths, self._host))

    def _forward(self, ops: Ops, inputs: Inputs, lengths: Lengths) -> dict[str, Array]:
        forward = ForwardPass(ops, self.spec, inputs, inputs, lengths)
        return {LOGITS: forward.logits()} | forward.state_after()


class BuiltInActor:
    def __init__(self, model: BuiltInModel, sampler: ActionSampler) -> None:
        self._model, self._sample, spec = model, sampler, model.spec
        self.initial_state = [np.zeros(spec.state_size, np.float32) for _ in spec.state_keys]
        # Acting needs no value, but a recurrent value tower must keep its state up to date.
        self._extras = [PIXELS, GLOBAL_STATE] if spec.state_size else [PIXELS]
        self._state_keys, self._outputs = spec.state_keys, [LOGITS, *spec.state_keys]
        self._has_lists = bool(spec.towers[POLICY].attention)

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        """For a stack, the extra MEMBER says whose each observation is."""
        model, allowed = self._model, extras.get(MASK)
        inputs = {OBS: rows}
        inputs.update(zip(self._state_keys, state, strict=True))
        for key in self._extras:
            if key in extras:
                inputs[key] = extras[key]
        lengths = _ONE_STEP
        if self._has_lists and PIXELS not in inputs:
            lengths = Lengths(1, places_to_read(model.spec, longest_lists(model.spec, rows)))
        upload, download = model.device.upload, model.device.download
        if model.policies == 1:
            outputs = model.forward({k: upload(each[None]) for k, each in inputs.items()}, lengths)
            logits, *after = [download(outputs[key])[0] for key in self._outputs]
            return ActorOutput(*self._sample(logits, explore, allowed), after)

        grid, order, places, back = _arrangement(extras[MEMBER].tobytes(), model.policies)
        inputs = {key: upload(each.take(grid, axis=0)) for key, each in inputs.items()}
        outputs = model.forward(inputs, lengths)
        found = (download(outputs[key]).reshape(grid.size, -1) for key in self._outputs)
        logits, *after = [each.take(places, axis=0) for each in found]
        allowed = None if allowed is None else allowed[order]
        # Policy by policy, the draws are those that separate actors would make.
        return ActorOutput(*self._sample(logits, explore, allowed), after).take(back)


@lru_cache(8)
def _arrangement(members_as_bytes: bytes, policies: int) -> tuple[np.ndarray, ...]:
    """Each policy's rows, padded to one length; the rows sorted by policy; their places in that
    grid; and the order that undoes the sorting."""
    members = np.frombuffer(members_as_bytes, np.int64)
    counts, order = np.bincount(members, minlength=policies), np.argsort(members, kind="stable")
    is_real = np.arange(counts.max()) < counts[:, None]
    grid = np.zeros(is_real.shape, np.int64)
    grid[is_real] = order
    return grid, order, np.flatnonzero(is_real), np.argsort(order)
