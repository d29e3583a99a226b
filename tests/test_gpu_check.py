"""scripts/gpu-check, on the CPU."""

import json
import re
import runpy
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.config import load
from harness.runners.gpu_acting import ModelOnGpu
from scripts.gpu_check import fast_paths, steps, update
from scripts.gpu_check.report import anonymous
from tests.support import ROOT, USERS_ENVIRONMENT


def test_an_update_equals_itself_and_a_planted_difference_fails(framework):
    case = "convolutional PPO"
    settings = update.CASES[case] | {"framework": framework}
    recorded = list(update.train(settings))

    def replay(**changes):
        return update.distances(recorded, list(update.train(settings | changes, "cpu", recorded)))

    same = replay(resources={"fast_paths": False})
    larger_steps = replay(training={"lr": 1.1 * update.LEARNING_RATE})
    larger_gradients = replay(training={"vf_loss_coeff": 2})
    assert max(same.values()) < 1e-3 and steps.judge_updates({case: same})
    assert larger_steps["weights"] == pytest.approx(0.1, abs=0.05)
    for part, distances in {"weights": larger_steps, "gradients": larger_gradients}.items():
        with pytest.raises(steps.StepFailed, match=f"the {part} of {case}"):
            steps.judge_updates({case: distances})
    with pytest.raises(steps.StepFailed):
        steps.judge_updates({case: {"weights": float("nan")}})


def test_a_fast_path_that_fails_is_named_and_the_others_are_still_timed(framework, monkeypatch):
    stacked = fast_paths.cases(framework)["stacked policies"]
    small = {"env": {"source": "airnet", "args": {"aircraft": 2, "stations": 1}}}
    small |= {"policies": "per_agent", "training": {"train_batch_size": 16, "num_epochs": 1}}
    on_gpu = fast_paths.Case(small | {"resources": {"act_on": "gpu"}}, "sampling", "acting_on_gpu")
    cases = {
        "stacked": replace(stacked, settings=small),
        "acting": replace(on_gpu, needs_gpu=False),
    }
    monkeypatch.setattr(fast_paths, "cases", lambda _: cases)
    monkeypatch.setattr(ModelOnGpu, "on_gpu", property(lambda _: 1 / 0))
    figures = fast_paths.timings(framework, gpus=0)
    with pytest.raises(steps.StepFailed, match=r"acting: .*for policy ac_0") as failure:
        steps.judge_fast_paths(figures)
    assert re.search(r"path: stacked \d", steps.judge_fast_paths(failure.value.figures)[0])


def test_the_plan_chooses_each_path_that_is_timed_on_a_gpu(framework):
    for name, case in fast_paths.cases(framework).items():
        if name != "sampling on the GPU":  # Its environment needs a real one.
            plain, fast = fast_paths.specs(case, framework, gpus=1)
            assert (plain.paths, plain.experiment) != (fast.paths, fast.experiment)


@pytest.mark.parametrize(("cpu", "winner"), [(0.1, "The CPU wins"), (0.3, "The GPU wins")])
def test_the_verdict_names_the_faster_device(cpu, winner):
    figures = {"gpu": {"learning_seconds": 0.2}, "cpu": {"learning_seconds": cpu}}
    assert winner in steps.judge_devices(figures)[0]


def test_the_image_holds_the_files_that_the_steps_read(tmp_path):
    for name in re.findall(r"^!(configs/.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    assert all(load(tmp_path / "configs" / file) for file, _ in steps.WORKLOADS.values())
    assert Path(update.PICTURES).parent == ROOT / "scripts/gpu_check"


@pytest.mark.parametrize("is_rehearsal", [False, True])
def test_each_workload_takes_the_settings_that_it_is_timed_with(monkeypatch, is_rehearsal):
    loaded = {}

    def train(name, *settings, file):
        loaded[name] = load(steps.CONFIGS / file, ["framework=torch", *settings])
        return {"verdict": ""}

    monkeypatch.setattr(steps, "is_installed", lambda _: True)
    check = SimpleNamespace(framework="torch", is_rehearsal=is_rehearsal, train=train)
    check.timings = lambda _: {}
    steps.utilisation(check)
    assert loaded.keys() == steps.WORKLOADS.keys()


def test_the_goal_for_use_is_of_the_busier_device():
    busy = steps.judge_use({"cpu_utilisation": 31.2, "gpu_utilisation": 84})
    assert busy == "On airnet, 84% of the GPU meets the goal of 80%."
    assert "61% of the cores misses" in steps.judge_use({"cpu_utilisation": 61})


def test_the_benchmarks_table_takes_a_gpu_that_reports_no_utilisation(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    row = {"seconds": {"sampling": 1, "learning": 1}, "policies": {}, "live_runners": 0}
    (trial := tmp_path / "run/tune/trial_000").mkdir(parents=True)
    (trial / "result.json").write_text(json.dumps(row | {"gpu": {"memory_mib": 900}}))
    (tmp_path / "run.mib").write_text("1")
    cells = runpy.run_path(str(ROOT / "scripts/benchmarks/gpu.py"))["cells"]
    assert cells(tmp_path / "run")[4:6] == ["", "900"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/home/ann/env/lib/x.py", line 3', 'File "x.py", line 3'),
        ("Results go to /tmp/a b/learns, and /data/ann/runs.", "Results go to <path>, and <path>"),
        (r"in C:\Users\ann\x and ~/secret", "in <path> and <path>"),
        ("(pid=7, ip=10.1.2.3) on lab-7.uni.edu: no", "(pid=7, ip=<address>) on <host>: no"),
        ("gcc -I/home/bo/inc -L$HOME/lib ../../bo/data", "gcc <path> <path> <path>"),
        ("/mnt/c/Users/Bo Smith/AppData/x.txt is missing", "<path> is missing"),
        ("host='proxy.corp', 2001:db8::1 as ann", "host=<host> <address> as <user>"),
        ("at 10:54:25 in std::bad_alloc", "at 10:54:25 in std::bad_alloc"),
        ("https://wandb.lab.edu/ann GPU-0a1b2c3d-11", "<address> <uuid>"),
        ("/usr/lib/libcuda.so.1: Driver/library mismatch", "libcuda.so.1: Driver/library mismatch"),
    ],
)
def test_the_report_names_no_path_or_host(monkeypatch, text, expected):
    monkeypatch.setattr(socket, "gethostname", lambda: "lab-7")
    monkeypatch.setenv("USER", "ann")
    assert anonymous(text, [Path("/tmp/a b")]) == expected


def test_with_no_gpu_the_steps_fail_and_the_report_says_why(tmp_path):
    env = USERS_ENVIRONMENT | {"CHECK_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    line = [ROOT / "scripts/gpu-check", "--only", "doctor", "learns", "--report", "to/send.json"]
    result = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True)
    text = (tmp_path / "to/send.json").read_text()
    report = json.loads(text)
    assert (result.returncode, report["ok"], report["rehearsal"]) == (1, False, False)
    assert [step["status"] for step in report["steps"]] == ["failed"] * 2 + ["not run"] * 8
    assert "hides every GPU" in report["steps"][1]["detail"] and report["steps"][1]["seconds"] > 0
    assert report["versions"]["ray"].startswith("2.61") and "driver" in report
    assert not any(str(folder) in text for folder in (tmp_path, ROOT, sys.prefix))
