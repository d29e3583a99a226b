import csv
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from harness import config, report
from harness.reporting.curves import band
from harness.reporting.ranking import bootstrap_interval, interquartile_mean
from harness.runs.directory import RunDirectory
from harness.runs.summary import Summary, TrialSummary
from tests.cli.in_process import run_command
from tests.support import write


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean([100, 1, 2, 3, 4, 5, 6, -50]) == (2 + 3 + 4 + 5) / 4
    assert interquartile_mean([1, 2, 9]) == 4


def test_intervals_worked_by_hand():
    # Of the 27 resamples of three, one is all lowest. That is 3.7%, more than the tail's 2.5%.
    assert bootstrap_interval([1, 2, 9]) == (1, 9)
    # Of 256 resamples of 0, 0, 0, 8: 13 hold three 8s or more, which is 5.1%, and give 8.
    assert bootstrap_interval([0, 0, 0, 8]) == (0, 8)
    # With one 9 among five, the middle three average 3 if it is drawn twice (20.5%), 6 if three
    # times (5.1%), and 9 if more often (0.7%).
    assert bootstrap_interval([0, 0, 0, 0, 9]) == (0, 6)
    assert bootstrap_interval([1, 2]) is None


def test_a_band_spans_the_seeds_that_reach_each_step():
    seeds = [(np.array([0, 10, 20]), np.array([0, 4, 8])), (np.array([0, 5]), np.array([2, 6]))]
    expected = [[0, 5, 10, 20], [1, 4, 4, 8], [0, 2, 4, 8], [2, 6, 4, 8]]
    np.testing.assert_allclose(band(seeds), expected)


def make_run(folder, name, scores, status="finished", **settings):
    """A sweep over `env.args.x`, with a score for each of its values and each of three seeds."""
    folder.mkdir()
    settings |= {"env": {"source": "airnet"}, "seeds": [0, 1, 2], "name": name}
    settings["search"] = {"space": {"env.args.x": {"grid": list(scores)}}}
    study, run = config.load(write(folder, settings)), RunDirectory.create(name, folder / "run")
    run.write_experiment(study.resolved(), {})
    summary = Summary(name, "PPO", "torch", status)
    for trial in study.trials:
        score = scores[trial.params["env.args.x"]][trial.seed]
        entry = TrialSummary(trial.id, trial.params, trial.seed, "columnar", status, 2, score=score)
        entry.stopped_early, entry.policy_returns = score == 99, {"a": 0, "<i>": 0}
        entry.verdict = "The GPU worked 6% of the time."
        summary.trials.append(entry)
        for n in (1, 2) if score is not None else ():
            row = {"iterations": n, "env_steps": 10 * n, "return_mean": score * n / 2}
            row["policies"] = {policy: {"return_mean": n} for policy in entry.policy_returns}
            row["seconds"] = {"sampling": 9, "learning": 1, "environment": 8}
            run.trial(trial.id).append(row | {"gpu": {"utilisation": 6, "memory_mib": 1200}})
    run.write_json("summary.json", summary.to_json())
    return run.path


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [v for k, v in attributes if k.endswith(("src", "href")) and v[0] != "#"]

    def handle_data(self, data):
        self.text += data


def test_unfinished_seeds_rank_last_and_names_are_escaped(tmp_path):
    scores = {
        "=1+1": [1, 2, 9],
        "<script>$x$": [20, 21, 22],
        "cut": [99, 50, 50],
        "none": [None] * 3,
    }
    run = make_run(tmp_path / "a", "<u>x</u>", scores)
    written = report(run)
    ranking = [(each["params"]["env.args.x"], each["iqm"]) for each in written["ranking"]]
    assert ranking == [
        ("<script>$x$", 21),
        ("=1+1", 4),
        ("cut", pytest.approx(199 / 3)),
        ("none", None),
    ]
    assert written["ranking"][2]["caveats"][:2] == [
        "only 3 seeds: the interval is too narrow",
        "seed 0 stopped early at iteration 2",
    ]
    assert written["reproduce"].endswith("""--set 'env.args.x="<script>$x$"' --set 'seeds=[2]'""")

    page = Page(run / "report.html")
    assert not {"script", "u", "i"} & set(page.tags) and not page.links
    assert page.tags.count("svg") == 3
    for text in ("<u>x</u>", "1. env.args.x=<script>$x$", "policy <i>", "6%, 1,200 MiB", "80%"):
        assert text in page.text
    with (run / "report.csv").open(encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert [(row["env.args.x"], row["score"]) for row in table[3:5]] == [
        ("'=1+1", "1"),
        ("'=1+1", "2"),
    ]


def test_runs_are_compared_while_one_is_still_going(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = make_run(tmp_path / "a", "slow", {1: [-3, -2, -1]}, training={"lr": 0.001})
    going = make_run(tmp_path / "b", "fast", {1: [5, 6, 7]}, "running", training={"lr": 0.5})
    with RunDirectory(going).held():
        result = run_command(capfd, "report", going, done)
    assert re.search(r"1 +slow env.args.x=1 +-2 +-3 to -1 +-3, -2, -1", result.stdout)
    assert "seed 2 running at iteration 2" in result.stdout
    differing = Page(tmp_path / "report.html").text.partition("Settings that differ")[2]
    assert differing.split()[:2] == ["Setting#1#2", "training.lr0.0010.5"]
    assert ",-3," in (tmp_path / "report.csv").read_text()


def test_a_run_whose_writer_has_gone_is_not_shown_as_running(tmp_path):
    run = make_run(tmp_path / "a", "killed", {1: [5, 6, 7]}, "running")
    with RunDirectory(run).held():
        pass
    assert report(run)["ranking"][0]["caveats"][-1] == "seed 2 interrupted at iteration 2"
