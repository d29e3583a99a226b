"""Modules and connectors as users write them for RLlib's RLModule stack."""

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    MultiAgentObservationPreprocessor,
)
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchMultiCategorical
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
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
