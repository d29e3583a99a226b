import gc
import os
import sys
import tempfile
import urllib.request
import uuid
from contextlib import ExitStack, chdir, closing
from dataclasses import replace
from subprocess import CompletedProcess

import pytest
from hypothesis import settings

from harness import backends, environ
from harness.cli.app import app
from harness.cluster import local
from harness.config import load
from harness.hardware.inventory import Machine
from harness.plan.fast_paths import Chooser
from harness.plan.resources import TrialPlan
from harness.plan.trial import FastPaths, TrialSpec
from harness.probing.probe import probe_env
from harness.processes import last_words
from harness.runs.directory import RunDirectory
from harness.runs.summary import Summary, TrialSummary
from tests import shared_ray as cluster
from tests.support import FRAMEWORKS, USERS_ENVIRONMENT, WORKSTATION, skip_graph_optimiser, write

os.environ.update(local.ENVIRONMENT | backends.ENVIRONMENT["tensorflow"])
# Runs keep their secrets there.
_STATE = tempfile.TemporaryDirectory(prefix="tests-state-")
os.environ["XDG_STATE_HOME"] = USERS_ENVIRONMENT["XDG_STATE_HOME"] = _STATE.name
# A stray call must fail, not start a stock Ray.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"

# The Python functions then run in this process, with its imports and the tests' patches.
last_words.is_heard = True

# Each full collection walks all of a framework's objects.
gc.set_threshold(50_000, 20, 20)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def goes_with_ray(item):
    """The environments' tests go there too, so that the parts take about as long."""
    return item.get_closest_marker("ray") or item.path.parent.name == "envs"


PARTS = {
    "framework": lambda item: "framework" in item.fixturenames,
    "ray": goes_with_ray,
    "rest": lambda item: not goes_with_ray(item),
}


def pytest_addoption(parser):
    parser.addoption("--part", choices=PARTS, help="run one part of what scripts/test runs")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        sampler = getattr(item, "callspec", None) and item.callspec.params.get("sampler")
        if "shared_ray" in item.fixturenames or sampler == "rllib":
            item.add_marker(pytest.mark.ray)
    if part := config.getoption("--part"):
        items[:] = filter(PARTS[part], items)


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    if request.param == "tensorflow":
        skip_graph_optimiser()
    return request.param


@pytest.fixture(scope="session")
def shared_ray(tmp_path_factory):
    with cluster.running(tmp_path_factory.mktemp("ray")):
        yield


@pytest.fixture
def cli(request, capfd, monkeypatch):
    """Runs the command in this process. In a test with the `ray` mark, it can train."""
    if request.node.get_closest_marker("ray"):
        request.getfixturevalue("shared_ray")
        monkeypatch.setattr(local, "refuse_second_ray", lambda: None)
    monkeypatch.setattr(local, "private_ray", cluster.lent)

    def cli(*arguments, cwd=".", env=None, cores=2):
        monkeypatch.setattr(Machine, "cores", lambda _: cores)
        for name in ("argv", "orig_argv"):
            monkeypatch.setattr(sys, name, ["harness", *map(str, arguments)])
        capfd.readouterr()
        with chdir(cwd), environ.updated(env or {}), pytest.raises(SystemExit) as ended:
            app(prog_name="harness")
        return CompletedProcess(arguments, ended.value.code, *capfd.readouterr())

    return cli


@pytest.fixture
def build(request, tmp_path):
    """A Trainer from YAML settings. Only a test that also uses `framework` runs on both.

    Where they need RLlib, it is the one inside `trainer.algorithm`, on the shared cluster.
    """
    is_named = "framework" in request.fixturenames
    framework = request.getfixturevalue("framework") if is_named else FRAMEWORKS[-1]
    with ExitStack() as stack:

        def build(
            settings, seed=0, first_iteration=0, *, in_rllib=False, paths=None, eager=False, **plan
        ):
            """`paths` are FastPaths, or "planned" for those that a run would take.

            Without them, a test that names no framework learns in ONNX Runtime where a run would.
            `eager` spares TensorFlow its tracing, which takes longer than a few small steps.
            """
            overrides = (
                ["rllib.framework.eager_tracing=false"]
                if eager and framework == "tensorflow"
                else []
            )
            study = load(write(tmp_path, {"framework": framework} | settings), overrides)
            experiment, plan = study.experiment, TrialPlan(**plan)
            spec = TrialSpec(experiment, probe_env(experiment), plan, seed, first_iteration)
            planned = Chooser(spec, WORKSTATION, has_imported_framework=True).choose
            if paths == "planned":
                paths = planned()[0]
            elif not (paths or is_named or plan.gpus or in_rllib):
                paths = FastPaths(learning_in_onnx=planned()[0].learning_in_onnx)
            spec = replace(spec, paths=paths or FastPaths())
            has_callbacks = experiment.rllib.callbacks.callbacks_class
            in_rllib = in_rllib or has_callbacks or plan.sampler == "rllib"
            if in_rllib or plan.env_runners:
                assert request.node.get_closest_marker("ray"), "mark this test with `ray`"
                request.getfixturevalue("shared_ray")
            if in_rllib:
                paths = replace(spec.paths, needs_rllib=True)
                algorithm = backends.build(replace(spec, paths=paths))
                stack.callback(algorithm.stop)
                trainer = algorithm.trainer
                trainer.algorithm = algorithm
            else:
                trainer = stack.enter_context(closing(backends.build_trainer(spec)))
            trainer.study = study
            return trainer

        yield build


@pytest.fixture
def save(tmp_path):
    """Write a trainer from `build` into a run directory, as a run would."""

    def save(trainer):
        study, run = trainer.study, RunDirectory.create("run", tmp_path / "run")
        settings = study.resolved()
        if settings["evaluation"]["final_episodes"] == "auto":  # It depends on the clock.
            settings["evaluation"]["final_episodes"] = 0
        run.write_experiment(settings, {})
        run.trial("trial_000").save(trainer.snapshot(), 1)
        trial = TrialSummary("trial_000", {}, 0, "columnar", "finished")
        summary = Summary("run", "PPO", study.experiment.framework, "finished", [trial])
        run.write_json("summary.json", summary.to_json())
        return run.path

    return save


@pytest.fixture
def s3(monkeypatch):
    """An address in an empty bucket, on a mock server."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    keys = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "test")
    for name, value in (keys | {"AWS_ENDPOINT_URL": url, "AWS_REGION": "us-east-1"}).items():
        monkeypatch.setenv(name, value)
    bucket = f"b{uuid.uuid4().hex}"
    urllib.request.urlopen(urllib.request.Request(f"{url}/{bucket}", method="PUT")).close()
    yield f"s3://{bucket}/run"
    server.stop()
