"""One policy acting on a batched environment's tensors, without their leaving the device."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from harness.backends.torch.device import to_device
from harness.backends.torch.ops import ops, sample
from harness.envs.adapters import Agent
from harness.envs.batched.arrays import on_host
from harness.envs.batched.worlds import ByAgent
from harness.envs.layout import PolicySpaces
from harness.envs.vector.normalizer import CLIP, Normalizer, RunningMeanStd, deviation_of
from harness.errors import FastPathError
from harness.models import acting
from harness.models.distribution import Distribution
from harness.runners.gpu_acting import ModelOnGpu, is_close
from harness.sampling.rollout import ACTIONS, LOGITS, LOGP, OBS
from harness.spaces.actions import ActionCodec, box_scale
from harness.spaces.encoders import BoxEncoder


class TensorPolicy:
    """Its rows are by agent, and then by world. The space of its observations is a Box."""

    def __init__(
        self,
        policy: PolicySpaces,
        codecs: dict[Agent, ActionCodec],
        model: ModelOnGpu,
        normalizer: Normalizer | None,
        example: ByAgent,
    ) -> None:
        """Raises FastPathError unless it treats the `example` observations as the CPU would."""
        self.agents, self._normalizer, self._codec = list(codecs), normalizer, policy.actions
        first = example[self.agents[0]]
        self._upload = partial(to_device, device=first.device)
        encoder = BoxEncoder(
            cast(spaces.Box, policy.observations.space), policy.observations.encoding
        )
        self._scale = [self._upload(e) for e in (encoder.centre, encoder.gain) if e is not None]
        ids = np.eye(len(policy.agent_ids), dtype=np.float32)
        own = ids[[policy.id_index(a) for a in codecs]] if len(ids) else np.zeros((len(codecs), 0))
        self._ids = self._upload(own.astype(np.float32).repeat(len(first), axis=0))
        self._decoders = [self._decoder(codec) for codec in codecs.values()]
        self._model: Any = model
        self._check(policy, list(codecs.values()), example)

    def begin_batch(self) -> None:
        """The sums are of distances from a typical value, so they lose nothing to rounding."""
        self._count, self._sums = 0, list[Tensor]()
        if self._normalizer:
            self._earlier = earlier = self._normalizer.current
            self._origin = self._upload(earlier.mean) if earlier.count else None
            self._earlier_squares = self._upload(earlier.squares)

    def end_batch(self) -> None:
        if self._normalizer:
            origin, sums, squares = on_host((self._origin, *self._sums))
            shift = sums / self._count
            stats = RunningMeanStd(
                self._count, origin + shift, np.maximum(squares - shift * sums, 0)
            )
            self._normalizer.add(stats)

    def rows(self, observations: ByAgent, *, are_new: bool) -> Tensor:
        """Only new observations count in the normaliser's statistics."""
        rows = self._encoded(observations)
        if self._normalizer:
            rows = self._normalized(rows, are_new)
        return torch.cat([rows.float(), self._ids], 1)

    def act(self, rows: Tensor) -> tuple[dict[str, Tensor], ByAgent]:
        """The rollout's columns, and the actions for the environment."""
        logits = self._model.on_gpu.forward({OBS: rows[None]})[acting.LOGITS][0]
        distribution = Distribution(ops, self._codec, logits)
        actions = sample(distribution, explore=True)
        columns = {ACTIONS: actions, LOGITS: logits, LOGP: distribution.logp(actions)[:, 0]}
        return columns, dict(zip(self.agents, self._decoded(actions), strict=True))

    def _encoded(self, observations: ByAgent) -> Tensor:
        rows = torch.cat([observations[agent] for agent in self.agents])
        rows = rows.reshape(len(rows), -1)
        return (rows - self._scale[0]) * self._scale[1] if self._scale else rows

    def _normalized(self, rows: Tensor, are_new: bool) -> Tensor:
        self._origin = rows[0].double() if self._origin is None else self._origin
        distances = rows - self._origin
        if are_new or not self._sums:
            added = distances.sum(0), distances.square().sum(0)
            self._sums = list(map(torch.add, self._sums, added) if self._sums else added)
            self._count += len(rows)
        count = self._earlier.count + self._count
        shift = self._sums[0] / count
        variance = ((self._earlier_squares + self._sums[1]) / count - shift.square()).clamp(min=0)
        deviation = deviation_of(variance, self._origin, self._earlier.epsilon)
        scaled: Tensor = (distances - shift) / deviation
        return scaled.clamp(-CLIP, CLIP)

    def _decoded(self, actions: Tensor) -> list[Tensor]:
        parts = actions.chunk(len(self.agents))
        return [decode(part) for decode, part in zip(self._decoders, parts, strict=True)]

    def _decoder(self, codec: ActionCodec) -> Any:
        space: Any = codec.space
        if not isinstance(space, spaces.Box):
            start = self._upload(np.asarray(space.start, np.int64).reshape(-1))
            return lambda rows: (rows + start).reshape(-1, *space.shape)
        arrays = *box_scale(space, codec.encoding.scale), space.low, space.high
        centre, radius, low, high = (self._upload(each.astype(np.float32)) for each in arrays)
        return lambda rows: (centre + radius * rows.reshape(-1, *space.shape)).clamp(low, high)

    def _check(self, policy: PolicySpaces, codecs: Sequence[ActionCodec], example: ByAgent) -> None:
        given = np.concatenate([on_host(example[agent]) for agent in self.agents])
        rows = policy.observations.encode(given, "Row {}".format, np.arange(len(given)))
        actions = policy.actions.random(len(rows), np.random.default_rng(0))
        parts = np.split(actions, len(codecs))
        expected = [rows, *(c.decode_stacked(part) for c, part in zip(codecs, parts, strict=True))]
        found = on_host((self._encoded(example).float(), *self._decoded(self._upload(actions))))
        if not all(map(is_close, found, expected)):
            raise FastPathError("its observations or actions differ from the CPU's")
        rows = np.hstack([rows, on_host(self._ids)], dtype=np.float32)
        if self._model.proven(rows, [], {}) is self._model.plain:
            raise FastPathError("a policy cannot act there")
