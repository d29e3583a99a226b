"""What the frameworks' adapters for `model.custom` share."""

from abc import abstractmethod

from harness.learning.networks import DeviceState, Network
from harness.models.network import Lengths
from harness.models.ops import Array, Device, Inputs, Ops
from harness.plan.trial import TrialSpec


class CustomNetwork(Network):
    """One policy's RLModule or TFModelV2, which keeps its weights itself.

    It is the user's, or the built-in network wrapped for callbacks and RLlib's sampler.
    """

    has_statistics: bool
    """Whether it has layers such as BatchNorm, which learn from their inputs."""
    row_shapes: dict[str, tuple[int, ...]]
    """Of the columns of the batch."""

    def __init__(self, spec: TrialSpec, policy: str, device: Device, state_parts: int) -> None:
        self.state = DeviceState(device)
        self.state_keys = [f"state_in_{index}" for index in range(state_parts)]
        self.max_seq_len = spec.experiment.settings_of(policy).model.max_seq_len
        self.spaces = spec.layout.policies[policy]

    def reads(self, column: str) -> bool:
        return True

    @abstractmethod
    def states_after(self, ops: Ops, inputs: Inputs, lengths: Lengths) -> dict[str, Array]:
        """The recurrent state at the end of sequences that have no padding, by `state_keys`."""

    @abstractmethod
    def update_statistics(self, ops: Ops, inputs: Inputs, lengths: Lengths) -> dict[str, Array]:
        """Let its layers learn from a minibatch.

        The loss is not run that way: it would use the minibatch's statistics where the actor used
        the running ones, and see a change in the policy.
        """
