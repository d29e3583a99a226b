"""One policy acting on a batched environment's tensors, without their leaving the device."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from harness.backends.torch.device import to_device
from harness.backends.torch.ops import ops, sample
from harness.envs.adapters import Agent
from harness.envs.batched.arrays import on_host
from harness.envs.batched.infos import marked_masks
from harness.envs.batched.worlds import ByAgent, WorldsStep
from harness.envs.vector.global_state import GLOBAL_STATE
from harness.envs.vector.normalizer import CLIP, Normalizer, RunningMeanStd, deviation_of
from harness.envs.vector.world_batch import WorldBatch
from harness.errors import EnvError, FastPathError
from harness.models import acting
from harness.models.distribution import Distribution
from harness.models.spec import NetworkSpec
from harness.runners.gpu_acting import ModelOnGpu, is_close
from harness.sampling.rollout import ACTIONS, LOGITS, LOGP, OBS
from harness.spaces.actions import ActionCodec, box_scale
from harness.spaces.masks import MASK, MASKED_LOGIT
from harness.spaces.observations import ObservationCodec


class TensorEncoder:
    """Encodes and normalises the values of a Box."""

    def __init__(
        self, codec: ObservationCodec, normalizer: Normalizer | None, example: Tensor
    ) -> None:
        """Raises FastPathError unless it encodes the `example` as the CPU would."""
        self._upload, self._normalizer = partial(to_device, device=example.device), normalizer
        box: Any = codec.fields[0].encoder
        self._scale = [self._upload(each) for each in (box.centre, box.gain) if each is not None]
        self._unsynced: RunningMeanStd | None = None
        self._sums = torch.zeros(len(example), dtype=torch.float64, device=example.device)
        """Of all that each row has held. A NaN or an infinity stays in it."""
        self.example = codec.encode(on_host(example), "Row {}".format, np.arange(len(example)))
        if not is_close(on_host(self._scaled(example).float()), self.example):
            raise FastPathError("its observations or actions differ from the CPU's")

    def __call__(self, values: Tensor, is_new: Tensor) -> Tensor:
        """Only the rows that are new count in the normaliser's statistics."""
        rows = self._scaled(values)
        self._sums += rows.sum(1, dtype=torch.float64)
        if not self._normalizer:
            return rows.float()
        rows, weights = rows.double(), is_new.double()
        mean = weights @ rows / (count := weights.sum()).clamp(min=1)
        moments: Any = count, mean, weights @ (rows - mean).square()
        new = RunningMeanStd(*moments)
        if self._unsynced is None:
            self._earlier = RunningMeanStd(*self._upload(self._normalizer.current.table()))
        self._unsynced = new if self._unsynced is None else self._unsynced + new
        is_settled = self._normalizer.shared.is_settled
        stats: Any = self._earlier if is_settled else self._earlier + self._unsynced
        variance = torch.where(stats.count < 2, 1, stats.squares / stats.count)
        deviation = deviation_of(variance, stats.mean, self._normalizer.shared.epsilon)
        scaled: Tensor = (rows - stats.mean) / deviation
        return scaled.clamp(-CLIP, CLIP).float()

    def faulty_rows(self) -> list[int]:
        """Those that have held NaN or infinity. This waits for the device."""
        return list(np.flatnonzero(~np.isfinite(on_host(self._sums))))

    def hand_back(self) -> None:
        """Give the normaliser the statistics since the last call."""
        if self._normalizer and (new := self._unsynced):
            self._normalizer.add(RunningMeanStd(int(new.count), *on_host((new.mean, new.squares))))
        self._unsynced = None

    def _scaled(self, values: Tensor) -> Tensor:
        rows = values.reshape(len(values), -1)
        return (rows - self._scale[0]) * self._scale[1] if self._scale else rows


class TensorPolicy:
    """Its rows are by agent, and then by world. The space of its observations is a Box."""

    def __init__(
        self,
        name: str,
        batch: WorldBatch,
        network: NetworkSpec,
        model: ModelOnGpu,
        normalizer: Normalizer | None,
        first: WorldsStep,
    ) -> None:
        """Raises FastPathError unless it treats the `first` observations as the CPU would."""
        own = zip(first.observations, batch.policy_names, batch.codecs, strict=True)
        codecs: dict[Agent, ActionCodec] = {a: codec for a, its, codec in own if its == name}
        self.agents, self.state_keys = list(codecs), network.state_keys
        self._name, self._batch, self._spaces = name, batch, batch.layout.policies[name]
        self._model: Any = model
        rows, policy = self.joined(first.observations), self._spaces
        self.encoder = TensorEncoder(policy.observations, normalizer, rows)
        self._upload = partial(to_device, device=rows.device)
        self._worlds, zeros = len(rows) // len(codecs), partial(torch.zeros, device=rows.device)
        places = [policy.id_index(agent) if policy.agent_ids else 0 for agent in codecs]
        ids = np.equal.outer(np.repeat(places, self._worlds), np.arange(len(policy.agent_ids)))
        self._ids = self._upload(ids.astype(np.float32))
        self._state = {key: zeros(len(rows), network.state_size) for key in self.state_keys}
        self._last_actions = zeros(len(rows), policy.actions.width)
        self._no_masks = zeros(self._worlds, 1 + sum(policy.actions.discrete_sizes))
        self._no_masks[:, 1:] = 1
        self._decoders = [self._decoder(codec) for codec in codecs.values()]
        self._check(list(codecs.values()))
        for agent in codecs:  # Masks in another form than arrays raise, and the host samples.
            self._masks(first.infos.get(agent))

    def joined(self, by_agent: ByAgent) -> Tensor:
        return torch.cat([by_agent[agent] for agent in self.agents])

    def by_row(self, by_world: Tensor) -> Tensor:
        return torch.cat([by_world] * len(self.agents))

    def inputs(
        self, seen: Tensor, infos: ByAgent, rewards: ByAgent, goes_on: Tensor
    ) -> dict[str, Tensor]:
        """The network's, given encoded observations. Worlds that do not go on forget the past.

        The first column of MASK says whether the environment gave one.
        """
        policy, parts, is_kept = self._spaces, [seen], self.by_row(goes_on)[:, None]
        if policy.previous_action:
            parts.append(self._features(self._last_actions) * is_kept)
        if policy.previous_reward:
            paid = self.joined(rewards)[:, None] if rewards else torch.zeros_like(seen[:, :1])
            if limit := self._batch.experiment.rllib.environment.clip_rewards:
                paid = paid.clamp(-limit, limit)
            parts.append(torch.where(is_kept, paid / policy.reward_unit, 0).float())
        found = {key: each * is_kept for key, each in self._state.items()}
        masks = [self._masks(infos.get(agent)) for agent in self.agents]
        return found | {OBS: torch.cat([*parts, self._ids], 1), MASK: torch.cat(masks)}

    def act(self, inputs: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], ByAgent]:
        """The rollout's columns, and the actions for the environment."""
        outputs = self._model.on_gpu.forward({k: v[None] for k, v in inputs.items() if k != MASK})
        logits, self._state = outputs[acting.LOGITS][0], {k: outputs[k][0] for k in self.state_keys}
        if self._batch.applies_masks(self._name, has_seen_one=False):
            logits = logits.masked_fill(inputs[MASK][:, 1:] == 0, MASKED_LOGIT)
        distribution = Distribution(ops, self._spaces.actions, logits)
        self._last_actions = actions = sample(distribution, explore=True)
        columns = {ACTIONS: actions, LOGITS: logits, LOGP: distribution.logp(actions)[:, 0]}
        return columns, dict(zip(self.agents, self._decoded(actions), strict=True))

    def _masks(self, info: Any) -> Tensor:
        masks, marks = marked_masks(None, info, self._batch.layout.mask_key)
        if masks is None or not self._batch.applies_masks(self._name, has_seen_one=True):
            return self._no_masks
        convert = partial(torch.as_tensor, device=self._no_masks.device)
        given = masks if isinstance(masks, tuple) else [masks]
        parts = [convert(each).reshape(self._worlds, -1).float() for each in given]
        flags = torch.cat([1 - self._no_masks[:, :1], *parts], 1)
        if flags.shape != self._no_masks.shape:
            raise EnvError(
                f"action_mask has {flags.shape[1] - 1} flags for each world, but "
                f"{self._spaces.actions.space} needs one for each option."
            )
        return flags if marks is None else flags.where(convert(marks)[:, None] != 0, self._no_masks)

    def _features(self, actions: Tensor) -> Tensor:
        """As `ActionCodec.as_features`."""
        if not (sizes := self._spaces.actions.discrete_sizes):
            return actions.clamp(-1, 1)
        return torch.cat(list(map(ops.one_hot, actions.float().split(1, 1), sizes)), 1)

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

    def _check(self, codecs: list[ActionCodec]) -> None:
        policy, seen = self._spaces, self.encoder.example
        actions = policy.actions.random(len(seen), np.random.default_rng(0))
        expected = map(ActionCodec.decode_stacked, codecs, np.split(actions, len(codecs)))
        if not all(map(is_close, map(on_host, self._decoded(self._upload(actions))), expected)):
            raise FastPathError("its observations or actions differ from the CPU's")
        rows = np.pad(seen, [(0, 0), (0, policy.size - seen.shape[1])]).astype(np.float32)
        state = list(on_host(self._state).values())
        extras = {GLOBAL_STATE: np.zeros((len(rows), policy.critic_inputs), np.float32)}
        if (
            self._model.proven(rows, state, extras if policy.critic_inputs else {})
            is self._model.plain
        ):
            raise FastPathError("a policy cannot act there")
