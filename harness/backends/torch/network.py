"""The built-in network, made from its NetworkSpec.

Attribute names here are the keys of checkpoints, and the order of parameters that of the stored
optimiser state. Neither may change.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from harness.backends.torch.layers import ACTIVATIONS, conv, dense, gru, head, layer_norm, lstm
from harness.envs.vector.global_state import GLOBAL_STATE
from harness.models.layers import Gru, Layer, Lstm, Weights
from harness.models.spec import (
    POLICY,
    VALUE,
    AttentionSpec,
    ConvEncoderSpec,
    NetworkSpec,
    TowerSpec,
)
from harness.spaces.masks import MASKED_LOGIT

InitialWeights = Mapping[Layer, Weights]


class ConvEncoder(nn.Module):
    def __init__(self, spec: ConvEncoderSpec, initial: InitialWeights) -> None:
        super().__init__()
        self.image, self.layers = spec.image, nn.Sequential()
        for layer in spec.layers:
            self.layers.extend([conv(layer, initial[layer]), ACTIVATIONS[layer.activation]()])

    def forward(self, rows: Tensor) -> Tensor:
        pixels = rows[:, self.image.start : self.image.stop].reshape(-1, *self.image.shape)
        if not self.image.channels_first:
            pixels = pixels.permute(0, 3, 1, 2)
        return torch.flatten(self.layers(pixels), 1)


class Attention(nn.Module):
    def __init__(self, spec: AttentionSpec, initial: InitialWeights) -> None:
        super().__init__()
        self.items = spec.items
        self.from_item, self.from_own, self.deeper, self.score = (
            dense(layer, initial[layer]) for layer in spec.layers
        )
        self.activate = ACTIVATIONS[spec.activation]()

    def forward(self, rows: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        """The pooled items, and each item's embedding, as far as the batch's longest list goes."""
        items = self.items
        padded = rows[:, items.start : items.stop].reshape(-1, items.max_len, 1 + items.item_size)
        # Finding the longest list would make a GPU wait, and an ONNX trace would fix its length.
        if rows.is_cpu and not torch.jit.is_tracing():
            longest = (padded[..., 0] * torch.arange(1, items.max_len + 1)).max()
            padded = padded[:, : max(1, int(longest))]
        present = padded[..., :1]
        embedded = self.from_item(padded[..., 1:] * present) + self.from_own(own)[:, None]
        embedded = self.activate(self.deeper(self.activate(embedded))) * present
        weights = (self.score(embedded) + MASKED_LOGIT * (1 - present)).softmax(1)
        return (weights.transpose(1, 2) @ embedded).flatten(1), embedded


class Tower(nn.Module):
    def __init__(self, spec: TowerSpec, initial: InitialWeights) -> None:
        super().__init__()
        self.spec = spec
        # These names are keys in stored checkpoints: `eyes` read images, and `sets` read lists.
        self.eyes = nn.ModuleList(ConvEncoder(each, initial) for each in spec.conv_encoders)
        self.sets = nn.ModuleList(Attention(each, initial) for each in spec.attention)
        self.body = nn.Sequential()
        for hidden in spec.hidden:
            self.body.append(dense(hidden.dense, initial[hidden.dense]))
            if hidden.norm:
                self.body.append(layer_norm(hidden.norm, initial[hidden.norm]))
            self.body.append(ACTIVATIONS[hidden.activation]())
        self.lstm = lstm(spec.rnn, initial[spec.rnn]) if isinstance(spec.rnn, Lstm) else None
        self.gru = gru(spec.rnn, initial[spec.rnn]) if isinstance(spec.rnn, Gru) else None

    def forward(self, rows: Tensor, state: Any) -> tuple[Tensor, Any, list[Tensor]]:
        """The last hidden layer, the new recurrent state, and the item embeddings of each list."""
        spec, embeddings = self.spec, []
        if spec.has_encoders:
            parts = [encode(rows) for encode in self.eyes] + [rows[:, s] for s in spec.vector_spans]
            for items in (each.items for each in spec.attention):
                present = rows[:, items.start : items.stop : 1 + items.item_size]
                parts.append(present.mean(1, keepdim=True))
            own = torch.cat(parts, dim=1)
            attended = [attend(rows, own) for attend in self.sets]
            rows = torch.cat([own, *(pooled for pooled, _ in attended)], dim=1)
            embeddings = [embedded for _, embedded in attended]
        hidden = self.body(rows)
        if spec.rnn is None:
            return hidden, None, embeddings
        sequences = hidden.reshape(state["h"].shape[0], -1, hidden.shape[-1])
        if self.gru is not None:
            hidden, h = self.gru(sequences, state["h"][None])
            return hidden, {"h": h[0]}, embeddings
        assert self.lstm is not None
        hidden, (h, c) = self.lstm(sequences, (state["h"][None], state["c"][None]))
        return hidden, {"h": h[0], "c": c[0]}, embeddings


class Network(TorchRLModule, ValueFunctionAPI):
    def __init__(self, spec: NetworkSpec, rng: np.random.Generator, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.spec, initial = spec, spec.initial_weights(rng)
        self.towers = nn.ModuleDict({n: Tower(each, initial) for n, each in spec.towers.items()})
        self.log_std = nn.Parameter(torch.zeros(spec.free_log_stds)) if spec.free_log_stds else None
        self.policy_head = head(spec.policy_head, initial[spec.policy_head])
        self.value_head = head(spec.value_head, initial[spec.value_head])
        self.register_buffer("_order", torch.tensor(spec.pointers.order), persistent=False)

    def get_initial_state(self) -> dict[str, Any]:
        zeros = np.zeros(self.spec.state_size, np.float32)
        return {
            name: dict.fromkeys(self.spec.state_names, zeros) for name in self.towers if zeros.size
        }

    def compute_logits(self, batch: dict[str, Any]) -> Tensor:
        hidden, _, embeddings = self._run_tower(POLICY, batch)
        return self._logits(hidden, embeddings)

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Any:
        if embeddings is None:
            embeddings, _, _ = self._run_tower(self.spec.value_tower, batch)
        return self.value_head(embeddings).squeeze(-1)

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        # Acting needs no value, but a recurrent value tower must keep its state up to date.
        return self._forward_towers(batch, list(self.towers) if self.spec.state_size else [POLICY])

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._forward_towers(batch, list(self.towers))

    def _forward_towers(self, batch: dict[str, Any], names: list[str]) -> dict[str, Any]:
        outputs = {name: self._run_tower(name, batch) for name in names}
        hidden, _, embeddings = outputs[POLICY]
        result = {Columns.ACTION_DIST_INPUTS: self._logits(hidden, embeddings)}
        if self.spec.value_tower in outputs:
            result[Columns.EMBEDDINGS] = outputs[self.spec.value_tower][0]
        if self.spec.state_size:
            result[Columns.STATE_OUT] = {name: state for name, (_, state, _) in outputs.items()}
        return result

    def _run_tower(self, name: str, batch: dict[str, Any]) -> tuple[Tensor, Any, list[Tensor]]:
        rows = batch[Columns.OBS].reshape(-1, self.spec.towers[POLICY].input_size)
        if name == VALUE and self.spec.critic_inputs:
            rows = torch.cat(
                [rows, batch[GLOBAL_STATE].reshape(-1, self.spec.critic_inputs)], dim=1
            )
        return self.towers[name](rows, batch.get(Columns.STATE_IN, {}).get(name))

    def _logits(self, hidden: Tensor, embeddings: list[Tensor]) -> Tensor:
        logits = self.policy_head(hidden)
        if self.spec.pointers.lists:
            logits = self._point(logits.flatten(0, -2), embeddings).reshape(*logits.shape[:-1], -1)
        if self.log_std is not None:
            logits = torch.cat([logits, self.log_std.expand(*logits.shape[:-1], -1)], dim=-1)
        return logits

    def _point(self, outputs: Tensor, embeddings: list[Tensor]) -> Tensor:
        pointers, attention = self.spec.pointers, self.spec.towers[POLICY].attention
        parts, queries = [outputs[:, : pointers.ordinary]], outputs[:, pointers.ordinary :]
        for index, query in zip(pointers.lists, queries.chunk(len(pointers.lists), 1), strict=True):
            logits = (embeddings[index] * query[:, None]).sum(-1)
            missing = attention[index].items.max_len - int(logits.shape[1])
            parts.append(nn.functional.pad(logits, (0, missing)))
        return torch.cat(parts, dim=1).index_select(1, self._order)
