import os
import urllib.request
import uuid
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from hypothesis import settings

from harness import backends
from harness.algorithms.interfaces import FastPaths, TrialSpec
from harness.cluster import local
from harness.config import load
from harness.plan import Plan, TrialPlan
from harness.runs.directory import RunDirectory
from harness.runs.summary import Summary, TrialSummary
from harness.sampling.probe import probe_env
from harness.training.preflight.fast_paths import Chooser
from tests.support import FRAMEWORKS, WORKSTATION, write

os.environ.update(local.ENVIRONMENT | backends.ENVIRONMENT["tensorflow"])
# A stray call must fail, not start a stock Ray.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--framework-only", action="store_true", help="skip tests that use none")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--framework-only"):
        items[:] = [item for item in items if "framework" in item.fixturenames]
    for item in items:
        sampler = getattr(item, "callspec", None) and item.callspec.params.get("sampler")
        if "shared_ray" in item.fixturenames or sampler == "rllib":
            item.add_marker(pytest.mark.ray)


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture(scope="session")
def shared_ray(tmp_path_factory):
    with local.private_ray(Plan(4, 0, 256 << 20, 1, {}, ()), tmp_path_factory.mktemp("ray")):
        yield


@pytest.fixture
def build(request, framework, tmp_path):
    """A Trainer from YAML settings.

    Where they need RLlib, it is the one inside `trainer.algorithm`, on the shared cluster.
    """
    with ExitStack() as stack:

        def build(settings, seed=0, first_iteration=0, *, in_rllib=False, paths=None, **plan):
            """`paths` are FastPaths, or "planned" for those that a run would take."""
            study = load(write(tmp_path, {"framework": framework} | settings))
            experiment, plan = study.experiment, TrialPlan(**plan)
            spec = TrialSpec(experiment, probe_env(experiment), plan, seed, first_iteration)
            if paths == "planned":
                paths = Chooser(spec, WORKSTATION, has_imported_framework=True).choose()[0]
            spec = replace(spec, paths=paths or FastPaths())
            has_callbacks = experiment.rllib.callbacks.callbacks_class
            if in_rllib or has_callbacks or plan.env_runners or plan.sampler == "rllib":
                assert request.node.get_closest_marker("ray"), "mark this test with `ray`"
                request.getfixturevalue("shared_ray")
                algorithm = backends.build(spec)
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
        run.write_experiment(study.resolved(), {})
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
