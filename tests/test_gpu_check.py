"""scripts/gpu-check, on the CPU."""

import json
import re
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness.plan.trial import FastPaths
from harness.runners.gpu_acting import ModelOnGpu
from scripts.gpu_check import fast_paths, steps, update
from scripts.gpu_check.report import anonymous
from tests.support import ROOT, USERS_ENVIRONMENT


def test_an_update_equals_itself_and_a_planted_difference_fails(framework):
    case = "convolutional PPO"
    trainer = update.build(case, framework)
    try:
        recorded = update.record(trainer)
        same = update.replay(trainer, recorded)
        larger_steps = update.replay(trainer, recorded, lr=1.1 * update.LEARNING_RATE)
        recorded.batch.columns["advantages"] *= 2
        larger_gradients = update.replay(trainer, recorded)
    finally:
        trainer.close()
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
    on_gpu = replace(stacked, fast=FastPaths(acting_on_gpu=frozenset({"ac_0"})))
    cases = {"stacked": replace(stacked, settings=small), "acting": replace(on_gpu, settings=small)}
    monkeypatch.setattr(fast_paths, "cases", lambda _: cases)
    monkeypatch.setattr(ModelOnGpu, "on_gpu", property(lambda _: 1 / 0))
    figures = fast_paths.timings(framework, gpus=0)
    with pytest.raises(steps.StepFailed, match=r"acting: .*for policy ac_0") as failure:
        steps.judge_fast_paths(figures)
    assert re.search(r"path: stacked \d", steps.judge_fast_paths(failure.value.figures)[0])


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
    assert [step["status"] for step in report["steps"]] == ["failed"] * 2 + ["not run"] * 7
    assert "hides every GPU" in report["steps"][1]["detail"] and report["steps"][1]["seconds"] > 0
    assert report["versions"]["ray"].startswith("2.61") and "driver" in report
    assert not any(str(folder) in text for folder in (tmp_path, ROOT, sys.prefix))
