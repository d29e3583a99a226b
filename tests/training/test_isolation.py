"""Trials share no process, and a simulator that ends or outlives one is dealt with."""

import os
import subprocess
import sys

import pytest

from harness.cluster import local
from harness.inference.final import judge
from harness.processes import keeper
from tests.support import USERS_ENVIRONMENT, command, write
from tests.test_processes import is_heard, living, simulator, started_in
from tests.training.test_resume import rows
from tests.training.test_runs import ENV, SMALL, summary, training

pytestmark = pytest.mark.ray
SHORT = SMALL | {"stop": {"iterations": 1}, "recovery": {"restarts": 0}}
JUDGED = {"evaluation": {"final_episodes": 2}}


def train(cli, folder, settings, cores=1):
    return cli("train", write(folder, settings), "--out", folder / "run", cores=cores)


def test_each_trial_and_its_final_evaluation_have_their_own_global_state(cli, tmp_path):
    search = {"search": {"space": {"env.args.pay": {"grid": [1, 2, 3]}}}}
    result = train(cli, tmp_path, SHORT | JUDGED | simulator("Global", pay=0) | search)
    assert result.returncode == 0, result.stderr
    trials = summary(tmp_path / "run")["trials"]
    assert [(t["return_mean"], t["final"]["score"]) for t in trials] == [(1, 1), (2, 2), (3, 3)]


def test_what_the_checks_do_to_the_variables_and_the_folder_reaches_no_trial(cli, tmp_path):
    (tmp_path / "home").mkdir()
    search = {"search": {"space": {"env.args.pay": {"grid": [1, 2]}}}}
    file = write(tmp_path, SHORT | JUDGED | simulator("Settled", pay=0) | search)
    result = cli("train", file, "--out", "run", cwd=tmp_path, cores=1)
    assert result.returncode == 0, result.stderr
    trials = summary(tmp_path / "run")["trials"]
    assert [(t["return_mean"], t["final"]["score"]) for t in trials] == [(1, 1), (2, 2)]


def test_a_draw_that_ends_its_process_fails_only_its_own_trial(cli, tmp_path):
    search = {"space": {"env.args.pay": {"uniform": [0, 1]}}, "samples": 3, "searcher": "optuna"}
    result = train(cli, tmp_path, SHORT | simulator("Diverges", pay=0) | {"search": search})
    first, failed, last = summary(tmp_path / "run")["trials"]
    assert result.returncode == 1 and "diverged" in failed["error"]
    for trial in (first, last):
        assert trial["return_mean"] == pytest.approx(trial["params"]["env.args.pay"])


def test_a_crash_in_the_batch_that_appo_samples_ahead_fails_no_finished_trial(cli, tmp_path):
    crash = simulator("Ends", how="late exit", where="ray", after=40, once=str(tmp_path / "died"))
    resources = {"gpu": "none", "env_runners": 1, "envs_per_runner": 1}
    # Nothing is sampled past a batch that is known to be the last.
    settings = {"algorithm": "APPO", "resources": resources, "stop": {"time": 0.001}}
    result = train(cli, tmp_path, SHORT | crash | settings, 2)
    assert result.returncode == 0 and (tmp_path / "died").exists(), result.stderr


def test_a_runner_imports_no_framework_and_no_rllib_though_its_learner_has_one(tmp_path, framework):
    (tmp_path / "mine.py").write_text(
        "import sys\nfrom tests.cases.tasks import Steady\n"
        "class Mine(Steady):\n"
        "    def step(self, actions):\n"
        "        info = {n: n in sys.modules for n in ('torch', 'tensorflow', 'ray.rllib')}\n"
        "        return *super().step(actions)[:4], {'a_0': info}\n"
    )
    # Without the fast paths, as on a GPU, the learner is the framework's.
    resources = {"gpu": "none", "env_runners": 1, "fast_paths": False}
    settings = SHORT | {"env": {"source": "mine.py:Mine"}, "framework": framework}
    file = write(tmp_path, settings | {"resources": resources})
    line = command("train", file, "--out", "run")
    result = subprocess.run(line, env=ENV, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (row,) = rows(tmp_path / "run")
    assert (row["live_runners"], row["info"]) == (1, {"torch": 0, "tensorflow": 0, "ray.rllib": 0})


def test_a_simulators_open_files_hold_every_step(cli, tmp_path):
    settings = SHORT | JUDGED | simulator("Traced", folder=str(tmp_path))
    assert train(cli, tmp_path, settings).returncode == 0
    assert [bool(each.read_text()) for each in tmp_path.glob("final.*")] == [True, True]
    (trial,) = summary(tmp_path / "run")["trials"]
    assert [each.read_text() for each in tmp_path.glob("ray.*")] == ["." * trial["env_steps"]] * 2


def test_a_trial_that_pbt_replaces_forgets_its_old_settings(cli, tmp_path):
    search = {"space": {"env.args.pay": {"uniform": [1, 9]}}, "samples": 2}
    settings = SHORT | simulator("Global", pay=0) | {"stop": {"iterations": 2}}
    result = train(cli, tmp_path, settings | {"search": search | {"scheduler": "pbt", "every": 1}})
    assert result.returncode == 0, result.stderr
    trials = summary(tmp_path / "run")["trials"]
    paid = [[row["return_mean"] for row in rows(tmp_path / "run", t["id"])] for t in trials]
    assert [own[1] for own in paid] == pytest.approx([t["params"]["env.args.pay"] for t in trials])
    assert sorted(own[0] == pytest.approx(own[1]) for own in paid) == [False, True]


def test_a_crashed_trial_goes_on_from_its_last_iteration(cli, tmp_path):
    crash = simulator("Ends", how="segfault", where="ray", after=130, once=str(tmp_path / "died"))
    settings = SMALL | crash | {"stop": {"iterations": 5}, "checkpoint": {"every": 100}}
    result = train(cli, tmp_path, settings)
    assert result.returncode == 0, result.stderr
    assert "goes on from iteration 3." in result.stdout and is_heard(result.stdout)
    assert [row["iterations"] for row in rows(tmp_path / "run")] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("how", "when", "where", "runners"),
    [
        ("exit", "step", "ray", 0),
        ("abort", "close", "ray", 0),
        ("sys.exit", "close", "ray", 0),
        ("os._exit", "reset", "ray", 1),
        ("exit", "close", "ray", 1),
        ("exit", "construction", "final", 0),
        ("sys.exit", "step", "final", 0),
        ("hang", "step", "final", 0),
    ],
)
def test_a_simulator_that_ends_a_worker_is_heard(
    cli, monkeypatch, tmp_path, how, when, where, runners
):
    monkeypatch.setattr(judge, "MIN_PATIENCE", 4 if how == "hang" else 60)
    settings = SHORT | simulator("Ends", how=how, when=when, where=where)
    settings["resources"] = {"gpu": "none", "env_runners": runners}
    result = train(cli, tmp_path, settings | (JUDGED if where == "final" else {}), 1 + runners)
    assert result.returncode == 1 and is_heard(result.stderr), result.stderr
    (trial,) = summary(tmp_path / "run")["trials"]
    assert bool(trial["checkpoint"]) == (when == "close" or where == "final")


def test_a_kill_leaves_no_child_of_a_trials_simulator_and_no_temporary_file(tmp_path, monkeypatch):
    (temp := tmp_path / "a temporary folder with a long name").mkdir()
    monkeypatch.setitem(ENV, "TMPDIR", str(temp))
    settings = SMALL | simulator("Parent", folder=str(tmp_path)) | {"stop": {"time": "5m"}}
    settings["resources"] = {"gpu": "none", "env_runners": 0}
    with training(tmp_path, settings) as child:
        assert len(living(started_in(tmp_path, "ray"))) == 4 and any(temp.glob("harness-*"))
        below = keeper.descendants([child.pid])
        os.killpg(child.pid, 9)
        child.communicate(timeout=60)
    keeper.wait_for(below)
    assert not living(below + started_in(tmp_path)) and not any(temp.glob("harness-*"))


def test_a_full_temporary_folder_is_named(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(local, "MIN_TEMP_ROOM", 1 << 60)
    result = train(cli, tmp_path, SMALL | simulator("Plain") | {"stop": {"time": "5m"}})
    *_, cause, hint = result.stderr.splitlines()
    assert result.returncode == 3 and "is full" in cause and "TMPDIR" in cause
    assert "To continue: harness resume" in hint


def test_the_fork_servers_imports_do_not_look_for_a_gpu(framework):
    """A process cannot use CUDA if its parent has started it. This asks each framework."""
    program = f"""
from harness.cluster import fork_server
import sys
asked = []
if {framework == "torch"}:
    import torch
    torch.cuda.is_available = torch.cuda.device_count = lambda: asked.append(1)
fork_server._preload([
    "harness.training.tune.tuner", "onnxruntime", "harness.backends.{framework}.backend",
    "harness.rllib.{framework}.algorithm",
])
assert "harness.rllib.{framework}.algorithm" in sys.modules
if {framework == "tensorflow"}:
    from tensorflow.python.eager import context
    asked = context.context()._physical_devices or context.context()._initialized
assert not asked
"""
    result = subprocess.run([sys.executable, "-c", program], env=USERS_ENVIRONMENT, timeout=200)
    assert result.returncode == 0
