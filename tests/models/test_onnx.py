"""Programs in ONNX Runtime, in both of its layouts."""

import numpy as np
import pytest

from harness.learning.onnx_learner import Cpu
from harness.models.onnx import device


@pytest.mark.parametrize("kind", [device.OnnxDevice, Cpu])
@pytest.mark.parametrize("options", [3, 20, 40])
def test_a_softmax_and_its_gradient_are_right_for_any_number_of_rows(monkeypatch, kind, options):
    def program(ops, inputs):
        def logp(weights):
            kernel = ops.reshape(weights, (1, 5, options))
            log_probs = ops.log_softmax(ops.matmul(inputs["rows"], kernel))
            picked = ops.one_hot(inputs["picks"], options) * log_probs
            return ops.sum(ops.sum(picked, -1), 1), ops.exp(log_probs)

        return dict(zip(("gradient", "probs"), ops.gradient(logp, inputs["weights"]), strict=True))

    monkeypatch.setattr(device, "_MOST_PLANS", 2)
    cpu, rng = kind(), np.random.default_rng(0)
    weights = rng.standard_normal((1, 5 * options), np.float32)
    for count in (7, 1, 7, 50, 2):
        rows = rng.standard_normal((1, count, 5), np.float32)
        picks = rng.integers(options, size=(1, count, 1)).astype(np.float32)
        found = cpu.run(program, {"rows": rows, "picks": picks, "weights": weights})
        powers = np.exp(rows[0] @ weights.reshape(5, options))
        probs = powers / powers.sum(axis=1, keepdims=True)
        gradient = rows[0].T @ ((picks[0] == np.arange(options)) - probs)
        np.testing.assert_allclose(found["probs"][0], probs, atol=1e-5)
        np.testing.assert_allclose(found["gradient"][0], gradient.ravel(), atol=1e-4)
    (session,) = cpu._sessions.values()
    assert not session._session.get_session_options().enable_mem_pattern
