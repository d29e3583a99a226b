"""Real git repositories, and runs that record them without training."""

import subprocess

from harness import config
from harness.runs import provenance
from harness.runs.directory import RunDirectory
from harness.runs.files import sources
from harness.runs.summary import Summary
from tests.support import write


def git(folder, *arguments):
    identity = ("-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false")
    command = ["git", *identity, "-C", folder, *arguments]
    return subprocess.run(command, check=True, capture_output=True).stdout.decode().strip()


def commit(folder):
    git(folder, "add", "--all", "--force")
    git(folder, "commit", "--message", "Work")
    return git(folder, "rev-parse", "HEAD")


def make_project(folder):
    folder.mkdir()
    git(folder, "init", "--initial-branch", "main")
    (folder / "world.py").write_text("SPEED = 1\nWorld = None\n")
    write(folder, {"env": {"source": "world.py:World"}})
    return folder


def start(experiment, out, *overrides):
    """Write what a run has before it trains. Returns the warnings."""
    study, run = config.load(experiment, overrides), RunDirectory.create("", out)
    run.write_experiment(study.resolved(), sources.copy(run.path, study))
    run.write_json("plan.json", {})
    run.write_json("summary.json", Summary.of(study.experiment).to_json())
    return provenance.record(run, study, is_resumed=False)
