import numpy as np
import pytest

from harness.config import Training
from harness.learning.step import Programs
from harness.models.onnx.device import OnnxDevice

torch = pytest.importorskip("torch")


class Weights:
    def moved(self, inputs, change):
        return {"weights": inputs["weights"] - change}


@pytest.mark.parametrize("limit", [None, 0.5])
def test_it_steps_as_pytorchs_class_does_and_a_policy_can_skip_a_step(limit):
    theirs = torch.linspace(-2, 2, 6, requires_grad=True)
    stock, adam = (
        torch.optim.Adam([theirs], lr=0.1),
        Programs(Weights(), Training(grad_clip=limit), False, False).adam,
    )
    start, zeros = np.tile(theirs.detach().numpy(), (2, 1)), np.zeros((2, 6), "f")
    state = {"weights": start, "means": zeros, "squares": zeros, "steps": zeros[:, :1].copy()}
    given = {"coefficients": np.full((2, 3), 0.1, "f"), "is_going": np.ones((2, 1), "f")}
    given["is_stepping"] = np.float32([[1], [0]])
    for _ in range(4):
        stock.zero_grad()
        theirs.sin().sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs, limit or np.inf)
        stock.step()
        state = OnnxDevice().run(adam, state | given | {"gradient": np.cos(state["weights"])})
    np.testing.assert_allclose(state["weights"], [theirs.detach(), start[1]], atol=1e-4)
    assert state["steps"].ravel().tolist() == [4, 0]
