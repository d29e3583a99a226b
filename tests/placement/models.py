"""The experiments whose placement is checked: every kind of layer, action and critic."""

from importlib.util import find_spec

import pytest

from tests.backends.support import LSTM, relay, settings
from tests.support import case

ONLY_TORCH = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
ATTENTION = {"encoder": "attention", "attention_size": 8}
CENTRAL = {"critic": "central", "vf_share_layers": False}
BUILT_IN = {
    "dense": ("tasks.py:Recall", {}),
    "continuous": ("tasks.py:Dials", {"free_log_std": True, "fcnet_activation": "swish"}),
    "convolution": ("tasks.py:Spot", {"fcnet_activation": "elu"}),
    "masked lstm": ("teamwork.py:Locked", LSTM),
    "central critic": ("teamwork.py:Weather", CENTRAL),
    "attention": ("teamwork.py:Tallest", ATTENTION),
    "attention, lstm and central critic": ("teamwork.py:Tallest", LSTM | ATTENTION | CENTRAL),
}
MODELS = [*BUILT_IN, "custom", "custom recurrent"]
ALGORITHMS = ["PPO", "APPO"]
FIXED = {"bs": {"agents": "bs_*", "fixed": "random"}}
SMALL = {"train_batch_size": 40, "minibatch_size": 30, "grad_clip": 1.0, "use_kl_loss": True}


def with_algorithms(models):
    """APPO has a target network for each kind of layer, which leaves PPO only its loss to add."""
    pairs = [(model, "APPO") for model in models] + [("continuous", "PPO"), ("masked lstm", "PPO")]
    return pytest.mark.parametrize(("model", "algorithm"), pairs)


def config_of(model, algorithm, framework):
    if model in BUILT_IN:
        source, layers = BUILT_IN[model]
        return settings(source, algorithm, None, layers, **SMALL)
    if framework == "torch":
        module = "Remembering" if "recurrent" in model else "Plain"
        return with_custom(f"torch_code.py:{module}", algorithm)
    config = relay(custom=case("old_style_model.py:Normalised"), **(LSTM if "rec" in model else {}))
    config["training"] |= SMALL
    return config | {"algorithm": algorithm, "policies": {"ac": {"agents": "ac_*"}} | FIXED}


def with_custom(reference, algorithm="PPO"):
    model = {"custom": case(reference), "custom_model_config": {"width": 8}}
    return settings("tasks.py:Recall", algorithm, None, model, **SMALL)
