import itertools
import json
import queue
import shutil
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import ConfigError
from harness.runs import atomic
from harness.runs.directory import RunDirectory
from harness.runs.s3 import bucket_copy, lease
from harness.runs.s3.mirror import BackgroundMirror, S3Mirror
from harness.runs.s3.object_store import ObjectStore
from tests.runs.test_trial_directory import iterations, snapshot


def test_a_mirror_follows_the_folder(tmp_path, s3):
    (run := tmp_path / "run").mkdir()
    for name in ("summary.json", "old.gz", ".lock"):
        (run / name).write_text(name)
    bucket = S3Mirror(s3)
    bucket.check_unused()
    bucket.mirror(run)
    (run / "old.gz").rename(run / "new é.gz")
    bucket.mirror(run)
    fetched = S3Mirror(s3).fetch(tmp_path / "copy")
    assert {file.name: file.read_text() for file in fetched.iterdir()} == {
        "summary.json": "summary.json",
        "new é.gz": "old.gz",
    }
    with pytest.raises(ConfigError, match=f"harness resume {s3}"):
        S3Mirror(s3).check_unused()


def test_a_run_has_one_writer_at_a_time(s3):
    with (
        S3Mirror(s3).held(),
        pytest.raises(ConfigError, match="Another process"),
        S3Mirror(s3).held(),
    ):
        pass
    with S3Mirror(s3).held():
        pass


@pytest.mark.usefixtures("s3")
def test_a_bucket_that_takes_no_writes_is_named():
    with pytest.raises(ConfigError, match="Cannot use s3://none/x"), S3Mirror("s3://none/x").held():
        pass


@pytest.mark.parametrize("address", ["gs://bucket/x", "s3://bucket"])
def test_other_addresses_are_refused(address):
    with pytest.raises(ConfigError, match="like s3://bucket/name"):
        S3Mirror(address)


@pytest.fixture
def sleep(monkeypatch):
    """Moves the leases' clock past their expiry, as if the machine had been suspended."""
    now = [time.time()]
    monkeypatch.setattr(lease, "time", SimpleNamespace(time=lambda: now[0]))
    return lambda: now.insert(0, now[0] + 2 * lease.LEASE_SECONDS)


def test_a_holder_renews_its_lease_while_it_writes_nothing(s3, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.2)
    with lease.Lease(store := ObjectStore(s3)).held():
        first, deadline = store.get(".lease"), time.monotonic() + 60
        while store.get(".lease") == first:
            assert time.monotonic() < deadline


def test_a_holder_that_slept_leaves_its_successors_lease_and_files_alone(tmp_path, s3, sleep):
    (tmp_path / "summary.json").write_text("stale")
    store, sleeper = ObjectStore(s3), S3Mirror(s3)
    with ExitStack() as successor:
        with sleeper.held():
            sleep()
            successor.enter_context(S3Mirror(s3).held())
            theirs = json.loads(store.get(".lease")[0])["owner"]
            with pytest.raises(lease.LeaseLost, match="took over"):
                sleeper.mirror(tmp_path)
        assert sorted(store.versions()) == [".lease"]
        assert json.loads(store.get(".lease")[0])["owner"] == theirs
    assert sorted(store.versions()) == []


def test_a_holder_that_slept_goes_on_only_if_nobody_came_meanwhile(tmp_path, s3, sleep):
    (tmp_path / "summary.json").write_text("first")
    with (sleeper := S3Mirror(s3)).held():
        sleep()
        sleeper.mirror(tmp_path)
        sleep()
        with S3Mirror(s3).held():
            (tmp_path / "summary.json").write_text("stale by now")
        with pytest.raises(lease.LeaseLost):
            sleeper.mirror(tmp_path)
    assert ObjectStore(s3).get("summary.json")[0] == b"first"


@pytest.mark.parametrize("earlier", [None, b'{"owner": "killed", "until": 0}'])
def test_of_two_that_both_find_the_lease_free_one_is_refused(s3, monkeypatch, earlier):
    store = ObjectStore(s3)
    if earlier:
        store.put(".lease", earlier)
    with ExitStack() as rival:
        replace = store.replace

        def overtaken(*arguments):
            rival.enter_context(S3Mirror(s3).held())
            return replace(*arguments)

        monkeypatch.setattr(store, "replace", overtaken)
        with pytest.raises(ConfigError, match="Another process"), lease.Lease(store).held():
            pass


@pytest.mark.parametrize("lost", ["", "tune"])
def test_a_folder_that_is_deleted_takes_nothing_from_the_bucket(tmp_path, s3, lost):
    names = ["summary.json", "tune/trial_000/checkpoint_000001/arrays.npz"]
    for name in names:
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "run" / name).touch()
    (bucket := S3Mirror(s3)).mirror(tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / lost)
    with suppress(OSError):
        bucket.mirror(tmp_path / "run")
    assert sorted(ObjectStore(s3).versions()) == names


@pytest.fixture
def run(tmp_path):
    """A run that keeps one checkpoint, and whose `save` adds an iteration."""
    trial = RunDirectory.create("run", tmp_path / "run").trial("trial_000")

    def save(iteration):
        trial.append({"iterations": iteration})
        trial.save(snapshot(iteration), keep=1)
        atomic.replace(tmp_path / "run/summary.json", b"%d" % iteration)

    return SimpleNamespace(path=tmp_path / "run", save=save)


def in_bucket(s3, tmp_path):
    """The iteration in the bucket's summary, and those of its valid checkpoints."""
    copy = S3Mirror(s3).fetch(Path(tempfile.mkdtemp(dir=tmp_path)))
    trial = RunDirectory(copy).trial("trial_000")
    valid = iterations(trial.checkpoints()[0])
    assert max(valid) <= len(trial.rows())
    return int((copy / "summary.json").read_text()), valid


def test_a_fetched_checkpoint_is_deleted_from_the_bucket_once_it_is_replaced(tmp_path, s3, run):
    run.save(1)
    S3Mirror(s3).mirror(run.path)
    shutil.rmtree(run.path)
    (bucket := S3Mirror(s3)).fetch(run.path)
    run.save(2)
    bucket.mirror(run.path)
    assert in_bucket(s3, tmp_path) == (2, [2])


def test_the_bucket_stays_valid_when_a_save_overlaps_every_request(tmp_path, s3, run, monkeypatch):
    run.save(1)
    (bucket := S3Mirror(s3)).mirror(run.path)
    run.save(2)
    later, seen = itertools.count(3), []

    def overlapped(request):
        def call(*arguments):
            request(*arguments)
            seen.append(in_bucket(s3, tmp_path))
            run.save(next(later))

        return call

    for method in ("put", "delete"):
        monkeypatch.setattr(ObjectStore, method, overlapped(getattr(ObjectStore, method)))
    with closing(bucket.view(run.path)) as view:
        run.save(next(later))
        bucket.upload(view)
    # It sends the results, two checkpoint files and the summary, then deletes two files.
    assert seen == [(1, [1]), (1, [1]), (1, [1, 2]), (2, [1, 2]), (2, [2]), (2, [2])]


def test_a_checkpoint_that_goes_unsent_leaves_the_older_one(tmp_path, s3, run, monkeypatch):
    run.save(1)
    (bucket := S3Mirror(s3)).mirror(run.path)
    run.save(2)
    monkeypatch.setattr("harness.runs.s3.mirror.MAX_OPEN_FILES", 1)
    with closing(bucket.view(run.path)) as view:
        run.save(3)
        bucket.upload(view)
    assert in_bucket(s3, tmp_path)[1] == [1]


def test_a_slow_upload_is_followed_by_only_the_newest(s3, run, monkeypatch):
    put, names = ObjectStore.put, queue.Queue()
    is_online = threading.Event()

    def slow(store, name, content):
        names.put(name)
        assert is_online.wait(30)
        put(store, name, content)

    monkeypatch.setattr(ObjectStore, "put", slow)
    mirror = BackgroundMirror(S3Mirror(s3))
    run.save(1)
    mirror.start(run.path)
    sent = [names.get(timeout=30)]
    for iteration in (2, 3):
        run.save(iteration)
        mirror.start(run.path)
    is_online.set()
    while sent.count("summary.json") < 2:
        sent.append(names.get(timeout=30))
    mirror.finish(run.path)
    folders = [Path(name).parent.name for name in sent if name.endswith("arrays.npz")]
    assert (folders, names.empty()) == (["checkpoint_000001", "checkpoint_000003"], True)


def test_nothing_is_uploaded_after_the_lease_is_released(s3, run):
    run.save(1)
    with (bucket := S3Mirror(s3)).held():
        view = bucket.view(run.path)
    with closing(view), pytest.raises(lease.LeaseLost):
        bucket.upload(view)
    assert sorted(ObjectStore(s3).versions()) == []


def start(folder, time):
    """Add a start to the run's provenance."""
    file = folder / "provenance.json"
    earlier = json.loads(file.read_text())["starts"] if file.exists() else []
    ours = {"time": time, "cwd": str(Path.cwd()), "command": ["python", "train.py"]}
    file.write_text(json.dumps({"starts": [*earlier, ours]}))


@pytest.fixture
def mirrored(tmp_path, s3, run, monkeypatch):
    """A run under runs/ that the bucket has up to iteration 2."""
    monkeypatch.chdir(tmp_path)
    start(run.path, "1")
    run.save(2)
    S3Mirror(s3).mirror(run.path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/first").symlink_to(run.path)
    return run


def test_a_resume_goes_on_from_a_local_folder_that_is_ahead_of_the_bucket(tmp_path, s3, mirrored):
    mirrored.save(5)
    start(mirrored.path, "2")
    folder = (bucket := S3Mirror(s3)).folder_to_resume()
    assert folder == tmp_path / "runs/first"
    bucket.mirror(folder)
    assert RunDirectory(S3Mirror(s3).fetch(tmp_path / "copy")).trial("trial_000").checkpoint_at(5)
    assert not [name for name in sorted(ObjectStore(s3).versions()) if "checkpoint_000002" in name]


def test_a_resume_takes_neither_of_two_that_have_both_gone_on(tmp_path, s3, mirrored):
    other = (bucket := S3Mirror(s3)).fetch(tmp_path / "another machine")
    start(other, "2")
    RunDirectory(other).trial("trial_000").save(snapshot(3), keep=1)
    bucket.mirror(other)
    fetched = S3Mirror(s3).folder_to_resume()
    assert RunDirectory(fetched).trial("trial_000").checkpoint_at(3)
    mirrored.save(9)
    with pytest.raises(ConfigError, match="runs/first is ahead of s3://"):
        S3Mirror(s3).folder_to_resume()


def test_a_resume_leaves_alone_the_folder_of_a_copy_at_another_address(tmp_path, s3, mirrored):
    S3Mirror(f"{s3}-2").mirror(S3Mirror(s3).fetch(tmp_path / "copy"))
    mirrored.save(5)
    assert S3Mirror(f"{s3}-2").folder_to_resume() != tmp_path / "runs/first"


def test_reading_a_run_downloads_only_what_is_read_and_that_once(s3, run, monkeypatch):
    for iteration in (1, 2, 3):
        RunDirectory(run.path).trial("trial_000").save(snapshot(iteration), keep="all")
    (run.path / "logs/harness.log").touch()
    (run.path / "summary.json").write_text("3")
    (bucket := S3Mirror(s3)).mirror(run.path)
    get, names = ObjectStore.get, []
    monkeypatch.setattr(ObjectStore, "get", lambda s, name: names.append(name) or get(s, name))
    for _ in range(2):
        assert RunDirectory(bucket_copy.of(s3)).trial("trial_000").checkpoint_at(2).iteration == 2
    assert [Path(each).parent.name for each in names] == ["", *["checkpoint_000002"] * 2]
    run.save(4)
    bucket.mirror(run.path)
    trial = RunDirectory(bucket_copy.of(s3)).trial("trial_000")
    valid, damaged = trial.checkpoints()
    assert (iterations(valid), damaged, trial.rows()[0]["iterations"]) == ([4], {}, 4)
