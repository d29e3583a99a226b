"""Shows hooks the Policy stack's batches as RLlib would make them, and then restores our rows."""

from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.utils.spaces.space_utils import flatten_to_single_ndarray

from harness.errors import TrialError
from harness.rllib.history import AgentStep, learned_rewards
from harness.sampling.rollout import ACTIONS, OBS, REWARDS
from harness.spaces.observations import ObservationCodec

NEXT_OBS = "new_obs"
_ENCODED = "harness/"
"""A prefix: a column as the network has it."""
_SHOWN = "harness/shown_"
"""A prefix: a column as it was shown, before any hook."""


def show(batch: Any, history: list[AgentStep], unscaled: ObservationCodec) -> None:
    """Give a trajectory the environment's values. It ends where the agent's `history` does."""
    if _ENCODED + OBS in batch:
        return
    steps = history[-len(batch) - 1 :]
    del history[:-1]
    batch[REWARDS] = learned_rewards(batch[REWARDS], steps[1:])
    # RLlib's functions for advantages ask the network for the value of this input.
    batch.get_single_step_input_dict = batch.copy(shallow=True).get_single_step_input_dict

    seen = [step.observation for step in steps]
    if isinstance(unscaled.space, spaces.Box):
        shape, dtype = unscaled.space.shape, unscaled.space.dtype
        observations = np.array([np.reshape(each, shape) for each in seen], dtype)
    else:
        observations = unscaled.encode(seen, str)
    actions = np.array([flatten_to_single_ndarray(step.action) for step in steps[1:]])
    shown = {OBS: observations[:-1], NEXT_OBS: observations[1:], ACTIONS: actions}
    for key, values in shown.items():
        batch[_ENCODED + key], batch[_SHOWN + key], batch[key] = batch[key], values, values.copy()


def restore(batch: Any) -> None:
    """A hook's changes are kept where the network takes the values that were shown."""
    for key in (OBS, NEXT_OBS, ACTIONS) if _ENCODED + OBS in batch else ():
        encoded, shown = batch[_ENCODED + key], batch[_SHOWN + key]
        if np.array_equal(batch[key], shown):
            batch[key] = encoded
        elif np.array_equal(shown.ravel(), encoded.ravel()):
            batch[key] = np.asarray(batch[key], encoded.dtype).reshape(encoded.shape)
        else:
            raise TrialError(
                f"A callback changes `{key}` in a batch, but the network takes them encoded. Make "
                f"the change in an env.wrappers entry, or write to `{_ENCODED + key}`."
            )
