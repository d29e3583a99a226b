import pytest

from harness import ConfigError
from harness.runs.bucket import Bucket


def test_a_mirror_follows_the_folder(tmp_path, s3):
    (run := tmp_path / "run").mkdir()
    for name in ("summary.json", "old.gz", ".lock"):
        (run / name).write_text(name)
    bucket = Bucket(s3)
    bucket.check_unused()
    bucket.mirror(run)
    (run / "old.gz").rename(run / "new é.gz")
    bucket.mirror(run)
    fetched = Bucket(s3).fetch(tmp_path / "copy")
    assert {file.name: file.read_text() for file in fetched.iterdir()} == {
        "summary.json": "summary.json",
        "new é.gz": "old.gz",
    }
    with pytest.raises(ConfigError, match=f"harness resume {s3}"):
        Bucket(s3).check_unused()


def test_a_run_has_one_writer_at_a_time(s3):
    with Bucket(s3).held(), pytest.raises(ConfigError, match="Another process"), Bucket(s3).held():
        pass
    with Bucket(s3).held():
        pass


@pytest.mark.usefixtures("s3")
def test_a_bucket_that_takes_no_writes_is_named():
    with pytest.raises(ConfigError, match="Cannot use s3://none/x"), Bucket("s3://none/x").held():
        pass


@pytest.mark.parametrize("address", ["gs://bucket/x", "s3://bucket"])
def test_other_addresses_are_refused(address):
    with pytest.raises(ConfigError, match="like s3://bucket/name"):
        Bucket(address)
