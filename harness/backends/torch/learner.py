"""Gradient steps on RLlib's loss, one policy at a time. A batch goes to the device once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.utils.schedules.scheduler import Scheduler

from harness.algorithms.interfaces import LOSS_STATS, TrialSpec
from harness.algorithms.minibatches import TRACE_STEPS, TrainBatch
from harness.backends.rllib.config import loss_settings
from harness.backends.torch.adam import Adam
from harness.runs.checkpoint import Arrays
from harness.sampling import rollout as c

# RLlib's APPO loss refuses the first, and neither loss reads the others.
_UNREAD = {c.NEXT_VALUES, c.VALUES, c.ENDS}
_SMALL_STEP = 1_000_000
"""Weights times rows below which waking more threads costs a gradient step more than it saves."""


def read(state: dict[str, Any]) -> Arrays:
    return {key: tensor.detach().cpu().numpy().copy() for key, tensor in state.items()}


def tensors(arrays: Arrays) -> dict[str, Any]:
    return {key: torch.tensor(array) for key, array in arrays.items()}


class _Notebook:
    """Stands in for RLlib's metrics logger in the loss, which would wait for the GPU."""

    def __init__(self) -> None:
        self.noted: dict[str, Any] = {}

    def log_dict(self, values: dict[str, Any], **_: Any) -> None:
        self.noted = values


class Learner:
    def __init__(self, rllib_learner: Any, spec: TrialSpec, policy: str) -> None:
        self._rllib, self._name = rllib_learner, policy
        self._module = rllib_learner.module[policy]
        self._training = spec.experiment.settings_of(policy).training
        self._parameters = [each for each in self._module.parameters() if each.requires_grad]
        self._size = sum(each.numel() for each in self._parameters)
        self._optimizer, self._steps = Adam(self._parameters), 0
        self._config = rllib_learner.config.copy(copy_frozen=False)
        self._config.training(**loss_settings(spec.experiment.algorithm, self._training))
        # The loss reads the length of a V-trace stretch from this key.
        self._config.rollout_fragment_length = TRACE_STEPS
        self._pairs = []
        if spec.experiment.algorithm == "APPO" and isinstance(self._module, TargetNetworkAPI):
            self._pairs = self._module.get_target_network_pairs()

    def fit(self, batch: TrainBatch, minibatches: Sequence[np.ndarray]) -> dict[str, float]:
        device = self._parameters[0].device

        def placed(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)

        arrays = {key: placed(array) for key, array in batch.arrays.items() if key not in _UNREAD}
        states = [placed(part) for part in batch.states]
        lengths = None if batch.seq_lens is None else placed(batch.seq_lens)
        order = placed(np.concatenate(minibatches)).split([len(each) for each in minibatches])
        notebook, logger = _Notebook(), self._rllib.metrics
        self._rllib.metrics = notebook
        threads = torch.get_num_threads()
        if self._size * batch.rows * self._training.num_epochs < _SMALL_STEP * len(minibatches):
            torch.set_num_threads(1)
        try:
            stats = [
                self._descend(self._minibatch(arrays, states, lengths, u), notebook) for u in order
            ]
        finally:
            self._rllib.metrics = logger
            torch.set_num_threads(threads)
        return dict(zip(LOSS_STATS, torch.stack(stats).mean(0).tolist(), strict=True))

    def gradient_steps(self) -> int:
        return self._steps

    def set_coefficients(self, lr: float, entropy: float, kl: float) -> None:
        self._optimizer.lr = lr
        self._rllib.entropy_coeff_schedulers_per_module[self._name] = Scheduler(entropy)
        self._rllib.curr_kl_coeffs_per_module[self._name] = kl

    def update_target(self, tau: float) -> None:
        for trained, target in self._pairs:
            targets = target.state_dict()
            for key, value in trained.state_dict().items():
                is_real = value.is_floating_point()
                targets[key].copy_(targets[key].lerp(value, tau) if is_real else value)

    def device(self) -> str:
        device = self._parameters[0].device
        return f"gpu:{device.index}" if device.type == "cuda" else "cpu"

    def weights(self) -> Arrays:
        # A module's own target network is a submodule, which only the learner's copy has.
        theirs = {
            id(t) for _, target in self._pairs for t in target.state_dict(keep_vars=True).values()
        }
        state = self._module.state_dict(keep_vars=True)
        return read({key: tensor for key, tensor in state.items() if id(tensor) not in theirs})

    def export(self) -> dict[str, Arrays]:
        parts = {"weights": self.weights(), "optimizer": read(self._optimizer.state())}
        return parts | ({"target": read(self._targets().state_dict())} if self._pairs else {})

    def load(self, parts: dict[str, Arrays]) -> None:
        if missing := self.weights().keys() - parts["weights"].keys():
            raise ValueError(f"it lacks {min(missing)}")
        self._module.load_state_dict(self._module.state_dict() | tensors(parts["weights"]))
        if "target" in parts and self._pairs:
            self._targets().load_state_dict(tensors(parts["target"]))
        else:
            self.update_target(1.0)
        self._optimizer.load(tensors(parts.get("optimizer", {})))

    def _targets(self) -> torch.nn.Module:
        return torch.nn.ModuleList(target for _, target in self._pairs)

    def _minibatch(
        self, arrays: dict[str, Any], states: list[Any], lengths: Any, units: torch.Tensor
    ) -> dict[str, Any]:
        batch = {key: array.index_select(0, units) for key, array in arrays.items()}
        if states:
            parts = [part.index_select(0, units) for part in states]
            batch[Columns.STATE_IN] = tree.unflatten_as(self._module.get_initial_state(), parts)
            batch[Columns.SEQ_LENS] = lengths[units]
            steps = torch.arange(batch[c.REWARDS].shape[1], device=units.device)
            batch[Columns.LOSS_MASK] = steps < batch[Columns.SEQ_LENS][:, None]
        elif lengths is not None:
            batch = {key: array.flatten(0, 1) for key, array in batch.items()}
            batch[Columns.LOSS_MASK] = torch.ones_like(batch[c.TERMINATED])
        leading = batch[c.REWARDS].shape
        batch[c.OBS] = batch[c.OBS].reshape(*leading, *self._module.observation_space.shape)
        batch[c.ACTIONS] = batch[c.ACTIONS].reshape(*leading, *self._module.action_space.shape)
        return batch

    def _descend(self, batch: dict[str, Any], notebook: _Notebook) -> torch.Tensor:
        loss = self._rllib.compute_loss_for_module(
            module_id=self._name,
            config=self._config,
            batch=batch,
            fwd_out=self._module.forward_train(batch),
        )
        loss.backward()
        if self._training.grad_clip:
            torch.nn.utils.clip_grad_norm_(self._parameters, self._training.grad_clip)
        self._optimizer.step()
        self._steps += 1
        noted = [
            notebook.noted[key] for key in ("policy_loss", "vf_loss", "entropy", "mean_kl_loss")
        ]
        return torch.stack(
            [torch.as_tensor(v, device=loss.device).detach() for v in (loss, *noted)]
        )
