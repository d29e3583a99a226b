import json
import shutil
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from harness import ConfigError
from harness.runs import lease
from harness.runs.object_store import ObjectStore
from harness.runs.s3 import S3Mirror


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
    """Moves the leases' clock past their expiry, as a suspended machine finds it."""
    now = [time.time()]
    monkeypatch.setattr(lease, "time", SimpleNamespace(time=lambda: now[0]))
    return lambda: now.insert(0, now[0] + 2 * lease.LEASE_SECONDS)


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
        assert store.names() == [".lease"]
        assert json.loads(store.get(".lease")[0])["owner"] == theirs
    assert store.names() == []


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
    assert ObjectStore(s3).names() == names
