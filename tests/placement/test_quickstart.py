"""What the quick-start's iteration asks of a GPU: waits, copies and operations."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest

from harness import backends
from harness.checks.prepare import prepare
from harness.config import load
from harness.config.loading import QUICKSTART
from harness.events import RunListener
from tests.backends.support import only_on
from tests.support import warned


@pytest.fixture
def quickstart(framework, tmp_path):
    """Builds its trainer with the learner as on a GPU, and acting on the CPU."""
    study = load(QUICKSTART, [f"framework={framework}", "resources.env_runners=0"])
    spec = prepare(study, tmp_path, RunListener()).first

    def quickstart(gpus):
        paths = replace(spec.paths, learning_in_onnx=frozenset(), compiles_on_gpu=True)
        return closing(
            backends.build_trainer(replace(spec, paths=paths, plan=replace(spec.plan, gpus=gpus)))
        )

    return quickstart


def sizes(trainer, result):
    """The gradient steps, and the bytes of the observations and of the weights."""
    policies, layout = result["policies"], trainer.spec.layout.policies
    rows = sum(4 * policies[name]["rows"] * layout[name].size for name in policies)
    weights = sum(4 * trainer.spec.network_of(name).weight_count for name in policies)
    assert not warned(result, "fast path")
    return sum(each["gradient_steps"] for each in policies.values()), rows, weights


def test_pytorch_copies_the_batch_once_and_replays_one_graph(framework, quickstart, request):
    only_on(framework, "torch")
    gpu = request.getfixturevalue("pretend_gpu")
    with quickstart(gpus=1) as trainer:
        trainer.step()
        with gpu.counting_waits():
            steps, rows, weights = sizes(trainer, trainer.step().row())
    assert steps == 32 and gpu.capturer.captures == 2  # One for each policy.
    assert rows < sum(gpu.uploads) < 1.25 * rows and weights < sum(gpu.downloads) < 2 * weights
    # For each policy: two parts of three passes, the losses of each epoch, and the weights.
    assert len(gpu.downloads) == 2 * 9 and len(gpu.uploads) <= 2 * 24
    assert gpu.calls < 55 * steps


def test_tensorflow_copies_the_batch_once_and_compiles_the_whole_step(framework, quickstart):
    only_on(framework, "tensorflow")
    from harness.backends.tensorflow.device import TensorFlowDevice as Device

    with quickstart(gpus=0) as trainer:
        trainer.step()
        traces = [dict(each.device.traces) for each in trainer.learners.values()]
        with (
            mock.patch.object(Device, "upload", autospec=True, side_effect=Device.upload) as up,
            mock.patch.object(
                Device, "download", autospec=True, side_effect=Device.download
            ) as down,
        ):
            steps, rows, weights = sizes(trainer, trainer.step().row())
    assert traces == [each.device.traces for each in trainer.learners.values()]
    uploads, downloads = (
        [
            4 * c.args[1].shape.num_elements() if each is down else c.args[1].nbytes
            for c in each.call_args_list
        ]
        for each in (up, down)
    )
    assert steps == 32 and len(downloads) == 2 * 9 and len(uploads) <= 2 * 24
    assert rows < sum(uploads) < 1.25 * rows and weights < sum(downloads) < 2 * weights

    # XLA compiles no shape that depends on the data, and the rest of a step only picks its rows.
    (loop,) = (trace for key, trace in traces[0].items() if key[0][-1] is True)
    functions = loop.graph.as_graph_def().library.function
    (body,) = (each for each in functions if each.signature.name.startswith("while_body"))
    ops = Counter(node.op for node in body.node_def if node.op not in ("Const", "Identity"))
    assert ops.pop("PartitionedCall") == 1 and ops.total() < 30
    assert ops.keys() <= {"GatherV2", "StridedSlice", "Pack", "AddV2", "EnsureShape"}
