"""TensorFlow, PyTorch and ONNX Runtime are one network, with one set of initial weights."""

import json
import subprocess

import numpy as np
import pytest

from tests.backends import few_iterations
from tests.backends.support import evaluated, only_on, sample, scrambled
from tests.support import ROOT, USERS_ENVIRONMENT, case

TORCH_PYTHON = ROOT / ".venv-torch/bin/python"


@pytest.mark.skipif(not TORCH_PYTHON.exists(), reason="needs `scripts/setup torch dev`")
def test_one_seed_trains_alike_on_tensorflow_and_pytorch(framework):
    only_on(framework, "tensorflow")
    line = [TORCH_PYTHON, "-m", "tests.backends.few_iterations", "torch"]
    on_torch = json.loads(subprocess.check_output(line, cwd=ROOT, env=USERS_ENVIRONMENT))
    expected = {name: pytest.approx(each, rel=2e-3, abs=2e-5) for name, each in on_torch.items()}
    assert few_iterations.train("tensorflow") == expected


def test_onnx_runtime_acts_as_the_framework_does_with_every_activation(build, framework):
    models = {
        "a_0": {"fcnet_activation": "relu", "free_log_std": True},
        "a_1": {"fcnet_activation": "elu", "vf_share_layers": True},
        "b_0": {"fcnet_activation": "swish", "layer_norm": True},
        "b_1": {"fcnet_activation": "linear"},
    }
    config = {
        "algorithm": "APPO",
        "env": {"source": case("tasks.py:Dials")},
        "model": {"fcnet_hiddens": [5, 4]},
        "training": {"use_kl_loss": True},
        "policies": {name: {"agents": name, "model": model} for name, model in models.items()},
    }
    trainer = scrambled(build(config))
    for name, rollout in sample(trainer, 8).items():
        trainer.learners[name].update_target(1.0, [name])
        outputs = evaluated(trainer, name, rollout)
        for column in ("action_dist_inputs", "action_logp"):
            np.testing.assert_allclose(
                rollout.columns[column], outputs[f"target_{column}"], atol=1e-4
            )
