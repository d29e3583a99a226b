"""A program: trains on a second logical CPU, and reports what would not be on a GPU in its place.

Usage: tensorflow_devices.py FOLDER. For each NAME.yaml there, it writes NAME.json. TensorFlow fixes
its devices when it starts, so this needs a process of its own.
"""

import json
import os
import sys
import traceback
from pathlib import Path

import numpy as np

from harness import backends
from harness.config import load
from harness.plan.resources import TrialPlan
from harness.plan.trial import FastPaths, TrialSpec
from harness.probing.probe import probe_env
from harness.runs import checkpoint
from tests.support import skip_graph_optimiser

DEVICE = "CPU:1"


def misplaced_variables(trainer):
    found = []
    for learner in trainer.learners.values():
        models = getattr(learner.network, "models", {}).values()
        arrays = {each.name: each for model in models for each in model.variables()}
        arrays |= learner.network.state
        found += [name for name, each in arrays.items() if not each.device.endswith(DEVICE)]
    return found


def nodes_of(trainer):
    """Of each traced graph of the learner's, with the bodies of its loops and branches."""
    for learner in trainer.learners.values():
        for trace in learner.device.traces.values():
            graph = trace.graph.as_graph_def()
            yield from graph.node
            for function in graph.library.function:
                yield from function.node_def


def types_of(node, name):
    """A node leaves out an attribute that has its default."""
    from tensorflow.python.framework import op_def_registry

    defaults = {each.name: each.default_value for each in op_def_registry.get(node.op).attr}
    value = node.attr[name] if name in node.attr else defaults[name]
    return set(value.list.type) if value.HasField("list") else {value.type}


def has_gpu_kernel(node):
    """The wheel lists its GPU kernels even where there is no GPU."""
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    return any(
        all(
            types_of(node, each.name) <= set(each.allowed_values.list.type)
            for each in kernel.constraint
        )
        for kernel in get_registered_kernels_for_op(node.op).kernel
        if kernel.device_type in ("GPU", "DEFAULT") and not kernel.label
    )


def examine(file):
    import tensorflow as tf

    experiment = load(file).experiment
    layout, folder = probe_env(experiment), file.with_suffix("")
    folder.mkdir()
    stacks = (tuple(layout.policies),) if experiment.policies == "per_agent" else ()
    paths = FastPaths(stacks, keeping_bytes=frozenset(layout.with_bytes))
    with tf.device(DEVICE):
        trainer, restored = (
            backends.build_trainer(TrialSpec(experiment, layout, TrialPlan(), seed, paths=paths))
            for seed in (0, 1)
        )
        trainer.step()
        checkpoint.write(trainer.snapshot(), folder)
        restored.load_snapshot(checkpoint.read(folder))
        np.testing.assert_equal(restored.snapshot().policies, trainer.snapshot().policies)
        nodes = list(nodes_of(trainer))
    # Keras's LSTM keeps a constant on the CPU that says which kernel ran.
    pinned = [node for node in nodes if node.device and node.name.split("/")[-1] != "runtime"]
    report = {
        "ops": sorted({node.op for node in nodes}),
        "variables": sorted({*misplaced_variables(trainer), *misplaced_variables(restored)}),
        "pinned": sorted({n.op for n in pinned if not n.device.endswith(DEVICE)}),
        "no_gpu_kernel": sorted({node.op for node in nodes if not has_gpu_kernel(node)}),
    }
    trainer.close(), restored.close()
    return report


def main(folder):
    os.environ.update(backends.ENVIRONMENT["tensorflow"], CUDA_VISIBLE_DEVICES="")
    import tensorflow as tf

    skip_graph_optimiser()
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    for file in sorted(folder.glob("*.yaml")):
        try:
            report = examine(file)
        except Exception:
            report = {"error": traceback.format_exc()}
        file.with_suffix(".json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
