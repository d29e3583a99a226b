"""The built-in network without convolutions or attention, for several policies at once.

Every array's first axis is the policies. Inputs and outputs then have rows and features. With a
recurrent layer, the rows are each sequence's first step, then each one's second, and so on.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from harness.config.settings import Framework
from harness.envs.vector.global_state import GLOBAL_STATE
from harness.models.layers import Dense, Gru, LayerNorm, Lstm
from harness.models.ops import Array, Ops
from harness.models.parameters import Parameters
from harness.models.spec import POLICY, VALUE, NetworkSpec
from harness.sampling.rollout import OBS

_ACTIVATIONS: dict[str, Callable[[Ops, Array], Array]] = {
    "tanh": lambda ops, x: ops.tanh(x),
    "relu": lambda ops, x: ops.relu(x),
    "elu": lambda ops, x: ops.elu(x),
    "swish": lambda ops, x: x * ops.sigmoid(x),
    "linear": lambda ops, x: x,
}


def state_keys(spec: NetworkSpec, framework: Framework) -> list[str]:
    """Names for the parts of the recurrent state, in the order that the framework has them."""
    parts = sorted(spec.state_names) if framework == "torch" else spec.state_names
    return [f"{tower}/{part}" for tower in spec.towers for part in parts]


class ForwardPass:
    """It runs each tower at most once, when an output needs it."""

    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        weights: Sequence[Array],
        inputs: Mapping[str, Array],
        time_steps: int = 1,
    ) -> None:
        """`inputs` has the observations, any global state, and the `state_keys`."""
        self._ops, self._inputs, self._time_steps = ops, inputs, time_steps
        self._spec, self._framework = parameters.spec, parameters.framework
        self._is_torch = parameters.framework == "torch"
        self._weights = parameters.by_layer(weights)
        self._outputs: dict[str, Array] = {}
        self._state: dict[str, Array] = {}

    def logits(self) -> Array:
        ops, count = self._ops, self._spec.free_log_stds
        logits = self._dense(self._spec.policy_head, self._tower(POLICY))
        if not count:
            return logits
        (log_std,) = self._weights[None]
        return ops.concat([logits, self._zeros_beside(logits) + log_std], -1)

    def values(self) -> Array:
        return self._dense(self._spec.value_head, self._tower(self._spec.value_tower))

    def state_after(self) -> list[Array]:
        for name in self._spec.towers if self._spec.state_size else ():
            self._tower(name)
        return [self._state[key] for key in state_keys(self._spec, self._framework)]

    def _tower(self, name: str) -> Array:
        if name not in self._outputs:
            rows, tower = self._inputs[OBS], self._spec.towers[name]
            if name == VALUE and self._spec.critic_inputs:
                rows = self._ops.concat([rows, self._inputs[GLOBAL_STATE]], -1)
            for hidden in tower.hidden:
                rows = self._dense(hidden.dense, rows)
                if hidden.norm:
                    rows = self._normalized(hidden.norm, rows)
                rows = _ACTIVATIONS[hidden.activation](self._ops, rows)
            if tower.rnn:
                steps = self._ops.split(rows, self._time_steps, 1)
                if isinstance(tower.rnn, Lstm):
                    rows = self._ops.concat(self._lstm(tower.rnn, name, steps), 1)
                else:
                    rows = self._ops.concat(self._gru(tower.rnn, name, steps), 1)
            self._outputs[name] = rows
        return self._outputs[name]

    def _zeros_beside(self, rows: Array) -> Array:
        return self._ops.greater(self._ops.sum(rows, -1), math.inf)

    def _product(self, rows: Array, kernel: Array) -> Array:
        return self._ops.matmul(rows, kernel, transpose_b=self._is_torch)

    def _dense(self, layer: Dense, rows: Array) -> Array:
        kernel, bias = self._weights[layer]
        return self._product(rows, kernel) + bias

    def _normalized(self, layer: LayerNorm, rows: Array) -> Array:
        ops, (scale, bias) = self._ops, self._weights[layer]
        centred = rows - ops.sum(rows, -1) / layer.outputs
        variance = ops.sum(centred * centred, -1) / layer.outputs
        return centred * (1 / ops.sqrt(variance + layer.epsilon)) * scale + bias

    def _lstm(self, layer: Lstm, tower: str, steps: Sequence[Array]) -> list[Array]:
        ops, (kernel, recurrent, *biases) = self._ops, self._weights[layer]
        if self._is_torch:
            biases = [ops.reshape(biases[0] + biases[1], (-1, 4 * layer.outputs, 1))]
        # One product gives the gates, with the bias as the weights of an input that is always 1.
        kernel = ops.concat([kernel, recurrent, *biases], 2 if self._is_torch else 1)
        h, c, outputs = self._inputs[f"{tower}/h"], self._inputs[f"{tower}/c"], []
        ones = self._zeros_beside(h) + 1
        for rows in steps:
            gates = self._product(ops.concat([rows, h, ones], -1), kernel)
            admit, keep, candidate, show = ops.split(gates, 4, -1)
            c = ops.sigmoid(keep) * c + ops.sigmoid(admit) * ops.tanh(candidate)
            h = ops.sigmoid(show) * ops.tanh(c)
            outputs.append(h)
        self._state |= {f"{tower}/h": h, f"{tower}/c": c}
        return outputs

    def _gru(self, layer: Gru, tower: str, steps: Sequence[Array]) -> list[Array]:
        ops, (kernel, recurrent, *biases) = self._ops, self._weights[layer]
        bias, recurrent_bias = biases if self._is_torch else ops.split(biases[0], 2, 1)
        h, outputs = self._inputs[f"{tower}/h"], []
        for rows in steps:
            *new_gates, new = ops.split(self._product(rows, kernel) + bias, 3, -1)
            *old_gates, old = ops.split(self._product(h, recurrent) + recurrent_bias, 3, -1)
            gates = [ops.sigmoid(a + b) for a, b in zip(new_gates, old_gates, strict=True)]
            reset, update = gates if self._is_torch else gates[::-1]
            candidate = ops.tanh(new + reset * old)
            h = candidate + update * (h - candidate)
            outputs.append(h)
        self._state[f"{tower}/h"] = h
        return outputs
