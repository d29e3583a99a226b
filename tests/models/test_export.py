"""The built-in network as an ONNX file."""

import onnx
import pytest

from harness.inference.export import export
from tests.backends.support import scrambled
from tests.learning import test_stack
from tests.released import networks

CONFIGS = {name: test_stack.config_of(name) for name in test_stack.CASES}
CONFIGS |= {name: networks.settings_of(name) for name in networks.MODELS}


@pytest.mark.parametrize("name", CONFIGS)
def test_an_export_is_valid_and_has_only_standard_operators(build, save, tmp_path, name):
    run = save(scrambled(build(CONFIGS[name], paths="planned")))
    # The export compares what its run_policy.py does with the checkpoint.
    policies = export(run, tmp_path / "out", None, None)["differences"]
    assert max(policies.values()) < 1e-4
    for policy in policies:
        model = onnx.load(tmp_path / "out" / f"{policy}.onnx")
        onnx.checker.check_model(model, full_check=True)
        assert {each.domain for each in (*model.opset_import, *model.graph.node)} == {""}
