"""Applies action masks in the RLModule stack's sampler."""

from collections.abc import Sequence
from typing import Any

import torch
from ray.rllib.connectors.module_to_env import GetActions

from harness.backends.torch.actor import refuse_masked_actions
from harness.envs.layout import EnvLayout
from harness.rllib.env import RLlibEnv
from harness.rllib.history import masks_of
from harness.rllib.names import own_name
from harness.sampling.rollout import ACTIONS, LOGITS
from harness.spaces.masks import MASKED_LOGIT


class GetMaskedActions(GetActions):
    """It comes before RLlib's own connector, which leaves actions that are already drawn."""

    def __init__(self, envs: Sequence[RLlibEnv], layout: EnvLayout) -> None:
        super().__init__()
        self._envs, self._layout = envs, layout

    def __call__(
        self, *, rl_module: Any, batch: Any, episodes: Any, shared_data: Any = None, **others: Any
    ) -> Any:
        env_of = {episode.id_: env for episode, env in zip(episodes, self._envs, strict=True)}
        for key, agents in shared_data["memorized_map_structure"].items():
            allowed = masks_of([env_of[id_].history.agents[agent][-1] for id_, agent in agents])
            if allowed is None:
                continue
            outputs, logits = batch[key], batch[key].get(LOGITS)
            if logits is not None and logits.shape[-1] == allowed.shape[-1]:
                flags = torch.from_numpy(allowed).to(logits.device).reshape(logits.shape)
                outputs[LOGITS] = logits.where(flags, MASKED_LOGIT)
            self._get_actions(outputs, rl_module[key], others["explore"])
            codec = self._layout.policies[own_name(self._layout, key)].actions
            refuse_masked_actions(outputs[ACTIONS].cpu().numpy(), allowed, codec)
        return batch
