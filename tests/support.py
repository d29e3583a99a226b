"""Helpers that tests in several folders share."""

import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import yaml

from harness import config
from harness.config import presets
from harness.config.document import Document
from harness.hardware import Gpu, Inventory
from harness.runs.result import Result

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
FRAMEWORKS = [name for name in ("tensorflow", "torch") if find_spec(name)]
WORKSTATION = Inventory(8, 32 << 30, 8 << 30, (Gpu("RTX", 24 << 30, 20 << 30),), "")
# Taken before the fixtures add Ray's variables, so that a command has to set its own.
USERS_ENVIRONMENT = dict(os.environ)


def case(reference):
    return f"{CASES}/{reference}"


def write(folder, settings, name="experiment.yaml"):
    path = folder / name
    text = settings if isinstance(settings, str) else yaml.safe_dump(settings, sort_keys=False)
    path.write_text(text, encoding="utf-8")
    return path


def experiment(source="airnet", args=None, **settings):
    """Unchecked settings, over the preset that turns nothing on."""
    written = {"preset": "rllib", "env": {"source": source, "args": args}} | settings
    return config.Experiment.model_validate(presets.applied(Document(written)).data)


def made_up_result(iterations=1, **fields):
    counts = dict.fromkeys(("env_steps", "agent_steps", "agent_steps_trained", "episodes"), 1)
    seconds = dict.fromkeys(("sampling", "learning", "environment", "total"), 1)
    others = {"uncredited_rewards": 0, "return_mean": None, "policies": {}, "learner_device": "cpu"}
    return Result(**counts | others | {"iterations": iterations, "seconds": seconds} | fields)


def warned(row, text):
    """The result's warning that has this text, or an empty one."""
    return next((each for each in row["warnings"] if text in each), "")


def skip_graph_optimiser():
    """TensorFlow takes longer to optimise a test's graph than to run it. Real commands keep it."""
    import tensorflow as tf

    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})


def awkward_python(folder):
    """This interpreter, as if its environment lay in a folder whose name a shell would mangle."""
    (link := folder / """O'Neil's "new" $HOME é""").symlink_to(sys.prefix)
    return str(link / Path(sys.executable).relative_to(sys.prefix))


def command(*arguments, python=sys.executable):
    return [python, "-m", "harness", *map(str, arguments)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def harness(*arguments, cwd=None, env=None, cores=None, python=sys.executable):
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    return subprocess.run(
        ["taskset", "-c", allowed, *command(*arguments, python=python)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=USERS_ENVIRONMENT | (env or {}),
        timeout=400,
    )
