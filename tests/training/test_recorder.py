"""The recorder, given a stored run's results and weights in place of a live trial's."""

import os
import shutil
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from harness import config, evaluate
from harness.checks.description import describe
from harness.checks.prepare import prepare
from harness.checks.resume import Revision
from harness.config.loading import expand
from harness.events import RunListener
from harness.runs import checkpoint
from harness.runs.directory import RunDirectory
from harness.runs.reader import StoredRun
from harness.runs.result import Result
from harness.runs.s3.lease import LeaseLost
from harness.runs.s3.mirror import S3Mirror
from harness.runs.s3.object_store import ObjectStore
from harness.training.tune import recorder as recording
from harness.training.tune.recorder import RunRecorder
from tests.support import case, write
from tests.training.test_resume import rows, stored
from tests.training.test_runs import SMALL, summary


class Messages(RunListener):
    def __init__(self):
        self.all = []

    def on_message(self, message):
        self.all.append(message)


def recorder_for(folder, settings):
    """A recorder of a new run, in which nothing has been written."""
    study = config.load(
        write(folder, SMALL | {"env": {"source": case("teamwork.py:Paid")}} | settings)
    )
    prepared = prepare(study, folder, RunListener())
    return RunRecorder(prepared, RunDirectory(folder), Messages())


@pytest.fixture
def resumed(tmp_path):
    """Opens a recorder on a stored run of six iterations, and can add iterations to it."""
    run = StoredRun.open(stored(tmp_path))
    result = rows(run.path)[-1]
    snapshot = checkpoint.read(run.path / run.summary.trials[0].checkpoint)

    def resumed(bucket=None, overrides=()):
        prepared = prepare(expand(run.document(), overrides), run.path, RunListener())
        recorder = RunRecorder(prepared, run.directory, Messages(), bucket)
        recorder.take_over(run.summary, Revision())
        recorder.open(describe(prepared))
        state = recorder.trials["trial_000"]

        def train(**reported):
            iteration = state.summary.iterations + 1
            recorder.record_result(state, Result.of(result | reported | {"iterations": iteration}))
            recorder.save_checkpoint(state, replace(snapshot, iteration=iteration))

        return SimpleNamespace(recorder=recorder, train=train, messages=recorder.listener.all)

    return resumed


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_run_whose_folder_is_renamed_is_saved_under_the_new_name(tmp_path, resumed):
    run = resumed()
    old = run.recorder.run.path
    new = old.rename(tmp_path / "new name")
    run.train()
    run.recorder.close("failed")
    assert run.messages == [f"Warning: {old} was renamed during training. The run is in {new}"]
    assert str(new) in str(run.recorder.failure) and not old.exists()
    assert summary(new)["trials"][0]["checkpoint_iteration"] == len(rows(new)) == 7
    assert len((new / "tune/trial_000/progress.csv").read_text().splitlines()) == 1 + 7
    assert evaluate(new, episodes=1, iteration=7)["return_mean"] == 10


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_deleted_run_keeps_the_trials_that_are_not_running(resumed, has_ended):
    run = resumed()
    if has_ended:
        run.train()
        run.recorder.record_end(run.recorder.trials["trial_000"])
    shutil.rmtree(old := run.recorder.run.path)
    run.recorder.catch_up()
    run.recorder.close("failed")
    new = old.with_name(f"{old.name}-rescued")
    assert summary(new)["trials"][0]["checkpoint_iteration"] == len(rows(new)) == 6 + has_ended
    assert evaluate(new, episodes=1)["return_mean"] == 10


def test_a_result_is_kept_whose_fault_names_a_file_that_is_not_in_utf_8(resumed):
    run = resumed()
    run.train(fault=os.fsdecode(b"No such file: caf\xe9.csv"))
    assert run.recorder.run.trial("trial_000").rows()[-1]["iterations"] == 7


def test_a_results_warning_is_said_once_and_is_in_the_summary(resumed):
    run = resumed()
    for count in (1, 2):
        run.train(warnings=[f"{count} masks are not applied."], done=False)
    assert summary(run.recorder.run.path)["trials"][0]["warnings"] == ["2 masks are not applied."]
    assert [each for each in run.messages if "masks" in each] == [
        "Warning: trial_000: 1 masks are not applied."
    ]


def test_a_save_does_not_read_the_earlier_checkpoints_again(resumed, monkeypatch):
    run, read, folders = resumed(), checkpoint.read, []
    run.train()
    monkeypatch.setattr(checkpoint, "read", lambda path: folders.append(path.name) or read(path))
    run.train()
    assert folders == [".draft"]


def test_training_does_not_wait_for_the_bucket_and_the_end_does(tmp_path, resumed, s3, monkeypatch):
    put, is_online = ObjectStore.put, threading.Event()
    monkeypatch.setattr(ObjectStore, "put", lambda *given: is_online.wait(30) and put(*given))
    run = resumed(S3Mirror(s3))
    for _ in range(5):
        run.train()
    run.recorder.close("interrupted")
    assert sorted(ObjectStore(s3).versions()) == []
    is_online.set()
    assert run.recorder.finish_mirror() and run.messages == []
    ours, copy = run.recorder.run.path, S3Mirror(s3).fetch(tmp_path / "copy")
    assert summary(copy) == summary(ours) and len(rows(copy)) == 11
    assert sorted(os.listdir(copy / "tune/trial_000")) == sorted(
        os.listdir(ours / "tune/trial_000")
    )


@pytest.mark.parametrize("error", [OSError("No answer."), LeaseLost("Another took over.")])
def test_an_error_of_the_background_mirror_is_reported(resumed, s3, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(ObjectStore, "put", fail)
    run = resumed(S3Mirror(s3))
    wait_for(lambda: run.recorder.catch_up() or run.messages or run.recorder.failure)
    if isinstance(error, LeaseLost):
        assert str(run.recorder.failure).startswith("Another took over. Its own work is in ")
    else:
        assert run.messages[0].startswith("Warning: the bucket is behind")
        assert run.recorder.failure is None
    assert not run.recorder.finish_mirror()


def test_a_checkpoint_is_due_five_minutes_of_training_after_the_last(resumed):
    run = resumed()
    state = run.recorder.trials["trial_000"]
    run.recorder.rewind(state)
    saved, row = state.summary.seconds, state.latest.row() | {"iterations": 7}

    def is_due(seconds):
        result = Result.of(row | {"seconds": row["seconds"] | {"total": saved + seconds}})
        return run.recorder.is_checkpoint_due(state, result)

    assert (is_due(299), is_due(301)) == (False, True)


def test_extending_a_run_keeps_the_checkpoint_that_it_ended_with(resumed):
    run = resumed(overrides=["stop.iterations=20", "checkpoint.keep=1"])
    for score in (100.0, 200.0, 300.0, 400.0):
        run.train(score=score)
    valid, _ = run.recorder.run.trial("trial_000").checkpoints()
    assert [each.iteration for each in valid] == [6, 9, 10]


def test_a_large_sweeps_summary_is_not_written_for_every_trial(tmp_path, monkeypatch):
    recorder, written, now = recorder_for(tmp_path, {"seeds": list(range(300))}), [], [0.0]
    monkeypatch.setattr(RunDirectory, "write_json", lambda _, n, s: written.append(s["trials"]))
    monkeypatch.setattr(recording, "time", SimpleNamespace(monotonic=lambda: now[0]))
    for state in recorder.trials.values():
        recorder.record_start(state, {})
        recorder.record_end(state, "It failed.")
        now[0] += 0.1
    assert sum(map(len, written)) < 15 * 300
    now[0] += 3
    recorder.catch_up()
    assert [each["status"] for each in written[-1]] == ["failed"] * 300
