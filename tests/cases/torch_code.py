"""Modules and connectors as users write them for RLlib's RLModule stack."""

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    MultiAgentObservationPreprocessor,
)
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchMultiCategorical
from ray.rllib.core.learner.utils import make_target_network
from ray.rllib.core.rl_module.apis import TargetNetworkAPI, ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import nn


class Plain(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        width = self.model_config["width"]
        self.body = nn.Sequential(nn.Linear(self.observation_space.shape[0], width), nn.Tanh())
        self.pi = nn.Linear(width, int(self.action_space.nvec.sum()))
        self.vf = nn.Linear(width, 1)

    def _forward(self, batch, **kwargs):
        return {Columns.ACTION_DIST_INPUTS: self.pi(self.body(batch[Columns.OBS]))}

    def compute_values(self, batch, embeddings=None):
        return self.vf(self.body(batch[Columns.OBS])).squeeze(-1)


class Remembering(Plain):
    """Has a state and a distribution of its own."""

    def setup(self):
        super().setup()
        self.gru = nn.GRU(self.model_config["width"], self.model_config["width"], batch_first=True)
        self.action_dist_cls = TorchMultiCategorical.get_partial_dist_cls(
            space=self.action_space, input_lens=list(self.action_space.nvec)
        )

    def get_initial_state(self):
        return {"h": torch.zeros(self.model_config["width"])}

    def _forward(self, batch, **kwargs):
        hidden, state = self.gru(self.body(batch[Columns.OBS]), batch[Columns.STATE_IN]["h"][None])
        return {
            Columns.ACTION_DIST_INPUTS: self.pi(hidden),
            Columns.STATE_OUT: {"h": state[0]},
            Columns.EMBEDDINGS: hidden,
        }

    def compute_values(self, batch, embeddings=None):
        if embeddings is None:
            embeddings = self._forward(batch)[Columns.EMBEDDINGS]
        return self.vf(embeddings).squeeze(-1)


class AppendSeven(MultiAgentObservationPreprocessor):
    def recompute_output_observation_space(self, observation_space, action_space):
        spaces = observation_space.spaces.items()
        return Dict({key: Box(-np.inf, np.inf, (each.shape[0] + 1,)) for key, each in spaces})

    def preprocess(self, observations, episode):
        return {agent: np.append(row, np.float32(7)) for agent, row in observations.items()}


def append_seven(env, spaces, device):
    return AppendSeven()


class Wilful(Plain):
    def _forward_exploration(self, batch, **kwargs):
        outputs = self._forward(batch)
        return outputs | {Columns.ACTIONS: torch.randint(2, (len(batch[Columns.OBS]), 2))}


class Regularised(Plain):
    """Has BatchNorm, and dropout both as a layer and as a function."""

    def setup(self):
        super().setup()
        width = self.model_config["width"]
        self.body = nn.Sequential(self.body[0], nn.BatchNorm1d(width), nn.Dropout(0.5))

    def features(self, batch):
        rows = batch[Columns.OBS]
        hidden = self.body(rows.flatten(0, -2)).reshape(*rows.shape[:-1], -1)
        return nn.functional.dropout(hidden, 0.5, self.training)

    def _forward(self, batch, **kwargs):
        return {Columns.ACTION_DIST_INPUTS: self.pi(self.features(batch))}

    def compute_values(self, batch, embeddings=None):
        return self.vf(self.features(batch)).squeeze(-1)


class RegularisedRecurrent(Regularised):
    def setup(self):
        super().setup()
        width = self.model_config["width"]
        self.gru = nn.GRU(width, width, num_layers=2, dropout=0.5, batch_first=True)

    def get_initial_state(self):
        return {"h": torch.zeros(2, self.model_config["width"])}

    def _forward(self, batch, **kwargs):
        state = batch[Columns.STATE_IN]["h"].transpose(0, 1).contiguous()
        hidden, state = self.gru(self.features(batch), state)
        return {
            Columns.ACTION_DIST_INPUTS: self.pi(hidden),
            Columns.STATE_OUT: {"h": state.transpose(0, 1)},
        }


class DropsOut(Plain):
    def _forward(self, batch, **kwargs):
        rows = nn.functional.dropout(batch[Columns.OBS], 0.5, self.training)
        return super()._forward({Columns.OBS: rows})


class Counting(TorchRLModule, ValueFunctionAPI):
    """Values a row at its step in the episode. It takes no sequence longer than max_seq_len."""

    def setup(self):
        self.logits = nn.Parameter(torch.zeros(self.model_config["max_seq_len"], 2))

    def get_initial_state(self):
        return {"steps": torch.zeros(1)}

    def _forward(self, batch, **kwargs):
        sequences, length = batch[Columns.OBS].shape[:2]
        return {
            Columns.ACTION_DIST_INPUTS: self.logits[:length].expand(sequences, length, 2),
            Columns.STATE_OUT: {"steps": batch[Columns.STATE_IN]["steps"] + length},
        }

    def _forward_train(self, batch, **kwargs):
        self.mean_target = batch[Columns.VALUE_TARGETS].mean()
        return {Columns.ACTION_DIST_INPUTS: self._forward(batch)[Columns.ACTION_DIST_INPUTS]}

    def compute_values(self, batch, embeddings=None):
        return batch[Columns.STATE_IN]["steps"] + torch.arange(batch[Columns.OBS].shape[1])


class WithOwnTarget(Plain, TargetNetworkAPI):
    def make_target_networks(self):
        self.old_body, self.old_pi = make_target_network(self.body), make_target_network(self.pi)

    def get_target_network_pairs(self):
        return [(self.body, self.old_body), (self.pi, self.old_pi)]

    def forward_target(self, batch):
        return {"target_network_action_dist_inputs": self.old_pi(self.old_body(batch[Columns.OBS]))}


class DoubleRewards(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes, agents_that_stepped_only=False):
            for reward in episode.get_rewards():
                self.add_batch_item(batch, Columns.REWARDS, 2 * reward, episode)
        return batch


def double_rewards(observation_space, action_space):
    return DoubleRewards()


class OwnAdvantages(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes, agents_that_stepped_only=False):
            for step in range(len(episode)):
                for column in (Columns.ADVANTAGES, Columns.VALUE_TARGETS):
                    self.add_batch_item(batch, column, np.float32(step), episode)
        return batch


def own_advantages(observation_space, action_space):
    return OwnAdvantages()


class ForShelf(TorchRLModule, ValueFunctionAPI):
    """Picks the item's remainder by 3, and turns the dial to where its weight says."""

    def setup(self):
        assert self.observation_space["weight"].high == 100 and self.action_space[0].high == 10
        self.value = nn.Embedding(10, 1)

    def _forward(self, batch, **kwargs):
        seen = batch[Columns.OBS]
        dial = [seen["weight"] / 25 / seen["kind"][..., None], torch.full_like(seen["weight"], -15)]
        picks = nn.functional.one_hot(seen["item"][..., 0] % 3, 3).float().log()
        return {Columns.ACTION_DIST_INPUTS: torch.cat([*dial, picks], -1)}

    def compute_values(self, batch, embeddings=None):
        return self.value(batch[Columns.OBS]["item"])[..., 0, 0]


class FailsBackwards(Plain):
    def compute_values(self, batch, embeddings=None):
        return self.vf(self.body(batch[Columns.OBS])).sigmoid().add_(1).squeeze(-1)
