import json
import os
import time
import zipfile

import numpy as np
import pytest

from harness import ConfigError
from harness.runs import checkpoint
from harness.runs.checkpoint import Snapshot
from harness.runs.trial_directory import TrialDirectory, VerifiedCheckpoints, best_of


def snapshot(iteration, score=0.0):
    metadata = {"score": score, "scores": {"recent": []}}
    return Snapshot("torch", iteration, metadata, {"a": {"weights": {"w": np.arange(500.0)}}})


def iterations(stored):
    return [each.iteration for each in stored]


@pytest.fixture
def folder(tmp_path):
    return TrialDirectory(tmp_path / "trial")


def test_the_newest_and_the_best_are_kept(folder):
    for iteration, score in enumerate([None, 5, 9, 1, 2, 3], 1):
        kept = folder.save(snapshot(iteration, score), keep=2)
    assert iterations(kept) == iterations(folder.checkpoints()[0]) == [3, 5, 6]
    assert best_of(kept).iteration == 3
    assert len(list(folder.path.iterdir())) == 3


DAMAGE = {
    "cut short": ("arrays.npz", lambda content: content[:-200]),
    "a flipped bit": ("arrays.npz", lambda c: c[:999] + bytes([c[999] ^ 1]) + c[1000:]),
    "a changed score": ("checkpoint.json", lambda c: c.replace(b'"score": 9', b'"score": 8')),
    "empty": ("checkpoint.json", lambda content: b""),
    "no object": ("checkpoint.json", lambda content: b"[]"),
}


@pytest.mark.parametrize(("name", "change"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_with_its_metrics(folder, name, change):
    for iteration in (1, 2, 3):
        folder.append({"iterations": iteration})
    folder.save(snapshot(1), 5)
    file = folder.save(snapshot(2, 9), 5)[-1].path / name
    file.write_bytes(change(file.read_bytes()))
    valid, (complaint,) = folder.rewind()
    assert (iterations(valid), folder.rows()) == ([1], [{"iterations": 1}])
    assert "checkpoint_000002 is damaged" in complaint
    assert len(list(folder.path.glob("damaged_checkpoint_000002*/arrays.npz"))) == 1
    dropped = (folder.path / "dropped_results.json").read_text().splitlines()
    assert list(map(json.loads, dropped)) == [{"iterations": 2}, {"iterations": 3}]


def test_damaged_checkpoints_do_not_count_towards_those_kept(folder):
    folder.save(snapshot(1, 1), 3)
    folder.save(snapshot(2, 5), 3)
    (folder.save(snapshot(3, 9), 3)[-1].path / "arrays.npz").unlink()
    assert iterations(folder.save(snapshot(4), 1)) == [2, 4]


def test_a_write_that_fails_leaves_the_earlier_checkpoint(folder, monkeypatch):
    folder.save(snapshot(1), 1)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        folder.save(snapshot(2), 1)
    assert [each.name for each in folder.path.iterdir()] == ["checkpoint_000001"]


def test_a_line_that_a_kill_cut_short_does_not_spoil_the_next(folder):
    folder.append({"iterations": 1})
    folder.save(snapshot(1), 1)
    with (folder.path / "result.json").open("a") as file:
        file.write('{"iterations": 2, "ret')
    folder.rewind()
    folder.append({"iterations": 2})
    assert folder.rows() == [{"iterations": 1}, {"iterations": 2}]


def test_a_newer_format_is_no_damage(folder):
    (stored,) = folder.save(snapshot(1), 1)
    (stored.path / checkpoint.METADATA).write_text(json.dumps({"format": 99}))
    with pytest.raises(ConfigError, match="from a newer harness"):
        folder.rewind()
    assert stored.path.exists()


@pytest.mark.parametrize(("name", "change"), DAMAGE.values(), ids=DAMAGE)
def test_a_checkpoint_damaged_after_it_was_verified_does_not_count(folder, name, change):
    verified = VerifiedCheckpoints()
    folder.save(snapshot(1, 5), 3, verified)
    file = folder.save(snapshot(2, 9), 3, verified)[-1].path / name
    before = file.stat()
    time.sleep(0.02)  # A file's times advance in ticks of up to 10 ms.
    file.write_bytes(change(file.read_bytes()))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` would.
    assert iterations(folder.save(snapshot(3), 1, verified)) == [1, 3]


@pytest.mark.parametrize(
    ("method", "size", "cause"),
    [(zipfile.ZIP_DEFLATED, 70 << 20, "would unpack to"), (zipfile.ZIP_BZIP2, 8, "not compress")],
)
def test_a_small_checkpoint_that_would_unpack_to_a_large_one_is_refused(
    tmp_path, method, size, cause
):
    (tmp_path / "checkpoint.json").write_text('{"format": 4, "framework": "torch", "iteration": 1}')
    with (
        zipfile.ZipFile(tmp_path / "arrays.npz", "w", method) as packed,
        packed.open("a/weights/w.npy", "w") as file,
    ):
        np.save(file, np.zeros(size, np.uint8))
    with pytest.raises(checkpoint.Damaged, match=cause):
        checkpoint.read(tmp_path)


def test_a_link_to_an_endless_file_is_not_read(folder):
    (stored,) = folder.save(snapshot(1), 1)
    (stored.path / "arrays.npz").unlink()
    for file in (stored.path / "arrays.npz", folder.path / "result.json"):
        file.symlink_to("/dev/zero")
    assert folder.rows() == [] and "Not a regular file" in folder.checkpoints()[1][stored.path]
