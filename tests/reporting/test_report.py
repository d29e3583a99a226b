import csv
import json
import os
import re
import shutil
import tracemalloc

import pytest
import yaml

from harness import ConfigError, config, curves, report
from harness.reporting.playback import Playback
from harness.runs import task
from harness.runs.directory import RunDirectory
from harness.runs.files import sources
from tests.released.stored import STORED
from tests.reporting.runs import Page, make_run, row, write_rows
from tests.support import write

STORED_RUNS = sorted(each.parent for each in STORED.glob("**/summary.json"))


def ranked(written):
    return [(each["environment"], each["rank"], each["iqm"]) for each in written["ranking"]]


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
    assert written["ranking"][2]["caveats"][0] == "seed 0 stopped early at iteration 2"
    assert written["reproduce"].endswith("""--set 'env.args.x="<script>$x$"' --set 'seeds=[2]'""")

    page = Page(run / "report.html")
    assert not {"u", "i"} & set(page.tags) and page.tags.count("script") == 3 and not page.links
    for text in ("<u>x</u>", "1. env.args.x=<script>$x$", "policy <i>", "6%, 1,200 MiB", "80%"):
        assert text in page.text
    with (run / "report.csv").open(encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert [(row["env.args.x"], row["score"]) for row in table[3:5]] == [
        ("'=1+1", "1.0"),
        ("'=1+1", "2.0"),
    ]


def test_runs_are_compared_while_one_is_still_going(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = make_run(tmp_path / "a", "slow", {1: [-3, -2, -1]}, training={"lr": 0.001})
    going = make_run(tmp_path / "b", "fast", {1: [5, 6, 7]}, "running", training={"lr": 0.5})
    with RunDirectory(going).held():
        result = cli("report", going, done)
    assert re.search(r"1 +slow env.args.x=1 +-2 +-2 +-4\.48 to 0\.484 +-3, -2, -1", result.stdout)
    assert "seed 2 running at iteration 2" in result.stdout
    differing = Page(tmp_path / "report.html").text.partition("Settings that differ")[2]
    assert differing.split()[:2] == ["Setting#1#2", "training.lr0.0010.5"]
    assert ",-3.0," in (tmp_path / "report.csv").read_text()


def test_close_values_do_not_look_equal(tmp_path):
    values = 0.9991, 0.9994, 0.99941234567
    written = report(run := make_run(tmp_path / "a", "a", {x: [-x] for x in values}))
    labels = [each["label"].removeprefix("env.args.x=") for each in written["ranking"]]
    assert labels == ["0.9991", "0.9994", "0.999"]
    differing = Page(run / "report.html").text.partition("Settings that differ")[2]
    assert differing.split()[1] == "env.args.x" + "".join(map(str, values))


def test_a_run_whose_writer_has_gone_is_not_shown_as_running(tmp_path):
    run = make_run(tmp_path / "a", "killed", {1: [5, 6, 7]}, "running")
    with RunDirectory(run).held():
        pass
    assert report(run)["ranking"][0]["caveats"][-1] == "seed 2 interrupted at iteration 2"


def test_a_folder_is_ranked_by_environment_and_a_damaged_run_is_left_out(tmp_path):
    def add(name, score, **settings):
        return make_run(tmp_path / name, name, {0.9: [score]}, over="training.gamma", **settings)

    add("a", 1)
    add("b", 2, training={"lr": 0.1})
    add("c", 3, env={"source": "airnet", "args": {"aircraft": 3}})
    add("d", 4, env={"source": "CartPole-v1"})
    (add("e", 5) / "summary.json").write_text('{"format": 99}')
    (add("f", 6) / "tune/trial_000/changes.json").write_text("{")
    add("g", 2.5, env={"source": "airnet", "args": {"aircraft": 3.0}})
    written = report(tmp_path)
    assert ranked(written) == [
        ("airnet", 1, 2),
        ("airnet", 2, 1),
        ("airnet (aircraft=3)", 1, 3),
        ("airnet (aircraft=3)", 2, 2.5),
        ("CartPole-v1", 1, 4),
    ]
    assert written["page"] == str(tmp_path / "report.html")
    assert (
        "is left out" in written["warnings"][0]
        and "format 99" in Page(tmp_path / "report.html").text
    )
    with pytest.raises(ConfigError, match="format 99"):
        report(tmp_path / "e/run")


def test_a_folder_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    make_run(tmp_path / "a", "a", {1: [1]})
    (tmp_path / "locked").mkdir()

    def refusing(path, scandir=os.scandir):  # Root can read any folder.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert report(tmp_path)["warnings"] == [f"Cannot read {tmp_path}/locked: Permission denied."]


def test_an_environment_is_known_by_its_code(tmp_path):
    for name, code in (("a", "reward = 1"), ("b", "reward = 1"), ("c", "reward = 2")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "env.py").write_text(code)
        make_run(tmp_path / name, name, {1: [1]}, env={"source": "env.py:Env"})
    first, second, third = (title for title, *_ in ranked(report(tmp_path)))
    assert first == second != third and third.startswith("env.py:Env (code ")


@pytest.mark.parametrize("place", ["source/map.json", "../map.json"], ids=["copied", "argument"])
def test_an_environment_is_known_by_its_data(tmp_path, monkeypatch, place):
    for name, data in (("a", "1"), ("b", "1"), ("c", "100")):
        run = make_run(tmp_path / name, name, {1: [1]})
        (run / "source").mkdir()
        (run / "source/env.py").touch()
        (run / place).write_text(data)
        settings = yaml.safe_load((run / "experiment.yaml").read_text())
        settings["env"] = {"source": "source/env.py:Env", "args": {"file": "map.json"}}
        study = config.load(write(run, settings))
        monkeypatch.chdir(run.parent)
        if "source" not in place:  # An older run has only the copy to go by.
            sources.copy(run, study)
            hashes = task.fingerprints(study.experiment, run)
            RunDirectory(run).write_json("plan.json", {"fingerprints": hashes})
    first, second, third = (title for title, *_ in ranked(report(tmp_path)))
    assert first == second != third


def test_a_search_over_the_environment_is_marked_wherever_it_is_ranked(tmp_path):
    run = make_run(tmp_path, "a", {1: [50], 2: [1]})
    Playback("trial_000", 2, {"score": (20, 1)}, 50).write(run)
    second = report(run, figures=tmp_path)["ranking"][1]["caveats"]
    assert "other settings than the first's" in second[-1] and "random" not in str(second)
    assert "Random policy on the task of #1" in (tmp_path / "score-by-steps.svg").read_text()


@pytest.mark.parametrize("metric", ["evaluation/score", "evaluation/info/success"])
def test_one_lucky_evaluation_does_not_beat_a_random_policy(tmp_path, metric):
    run = make_run(tmp_path, "a", {1: [0.5]}, score=metric, evaluation={"every": 2})
    evaluation = {"return_mean": 0.5, "score": 0.5, "info": {"success": 0.5}, "episodes": 4}
    write_rows(run, [row(2, 0.5, evaluation=evaluation, score_metric=metric)])
    report(run)
    assert "First score" in (run / "report.html").read_text()
    Playback("trial_000", 2, {metric: (0.25, 0.04)}, 100).write(run)
    assert report(run)["ranking"][0]["caveats"][0] == "not clearly better than a random policy"


def test_any_metric_ranks_in_either_direction(tmp_path, cli):
    run = make_run(tmp_path, "a", {1: [10], 2: [30]})
    assert ranked(report(run, metric="info/cost")) == [("airnet", 1, 90), ("airnet", 2, 70)]
    result = cli("report", run, "--metric", "info/cost", "--mode", "min", "--json")
    assert [iqm for *_, iqm in ranked(json.loads(result.stdout))] == [70, 90]
    assert "info/cost by steps" in Page(run / "report.html").text
    with pytest.raises(ConfigError, match=r"Did you mean info/cost\? They have: episode_len_mean"):
        report(run, metric="info/cots")


def test_a_score_to_minimise_ranks_and_compares_that_way(tmp_path):
    scores = {1: [1, 2, 3, 4, 6], 2: [5, 7, 8, 9, 10], 3: [0, 0, 0, 0, 99]}
    run = make_run(tmp_path, "a", scores, score={"metric": "info/cost", "mode": "min"})
    (environment,) = report(run)["environments"]
    (pair,) = environment["probability_of_improvement"]  # The third was stopped early.
    assert (pair["first"], pair["second"]) == ("env.args.x=1", "env.args.x=2")
    assert pair["probability"] == 24 / 25 and 0.5 < pair["interval"][0] < 0.7
    assert "96%" in Page(run / "report.html").text
    with (run / "report.csv").open(encoding="utf-8-sig") as file:
        first = next(csv.DictReader(file))
    assert (first["score_metric"], first["score_mode"]) == ("info/cost", "min")
    assert first["score"] == "1.0"


def test_four_seeds_give_no_probability(tmp_path):
    run = make_run(tmp_path, "a", {1: [1, 2, 3, 4], 2: [5, 6, 7, 8]})
    assert report(run)["environments"][0]["probability_of_improvement"] == []
    assert "needs 5 finished seeds" in Page(run / "report.html").text


def test_a_rise_within_chance_is_not_taken_for_learning(tmp_path):
    run = make_run(tmp_path, "a", {0.9: [-200], 0.99: [-1159]}, over="training.gamma")
    write_rows(run, [row(1, -1198, score_sem=60), row(2, -1159, score_sem=28)], "trial_001")
    Playback("trial_000", 2, {"score": (-1228, 38)}, 50).write(run)
    learned, flat = (each["caveats"][0] for each in report(run)["ranking"])
    assert flat == "not clearly better than a random policy" != learned


def test_figures_are_saved_as_svg_and_pdf(tmp_path):
    run = make_run(tmp_path, "a", {"$<b>": [1, 2]})
    files = report(run, figures=tmp_path / "new/figures")["figures"]
    assert sorted(files) == sorted(map(str, (tmp_path / "new/figures").iterdir()))
    assert "1. env.args.x=$&lt;b&gt;" in (tmp_path / "new/figures/score-by-steps.svg").read_text()
    pdf = (tmp_path / "new/figures/score-by-time.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def test_curves_are_tidy(tmp_path):
    make_run(tmp_path / "a", "a", {"p": [2, 4], "q": [6, None]})
    make_run(tmp_path / "b", "b", {0.9: [8]}, over="training.gamma")
    table = curves(tmp_path)
    assert list(table) == [
        *("run", "trial", "seed", "iteration", "env_steps", "metric", "value"),
        *("env.args.x", "training.gamma"),
    ]
    assert table[table.metric == "score"].astype(object).fillna("-").to_numpy().tolist()[3:7] == [
        ["a/run", "trial_001", 1, 2, 20, "score", 4, "p", "-"],
        ["a/run", "trial_002", 0, 1, 10, "score", 3, "q", "-"],
        ["a/run", "trial_002", 0, 2, 20, "score", 6, "q", "-"],
        ["b/run", "trial_000", 0, 1, 10, "score", 4, "-", 0.9],
    ]
    assert not table.duplicated(["run", "trial", "iteration", "metric"]).any()
    assert {"info/cost", "policies/<i>/entropy"} < set(table.metric)


def test_under_pbt_curves_have_the_settings_of_each_iteration(tmp_path):
    run = make_run(tmp_path, "a", {0.9: [1], 0.8: [2]}, over="training.gamma")
    settings = yaml.safe_load((run / "experiment.yaml").read_text())
    settings["search"] |= {"scheduler": "pbt", "samples": 2}
    settings["search"]["space"] = {"training.gamma": {"uniform": [0.5, 1]}}
    write(run, settings)
    configs = [{"trial": {"training.gamma": gamma}} for gamma in (0.9, 0.9, 0.7)]
    write_rows(run, [row(n, 0, config=each) for n, each in enumerate(configs, 1)])
    scores = curves(run).query("metric == 'score' and trial == 'trial_000'")
    assert scores["training.gamma"].tolist() == [0.9, 0.9, 0.7]


@pytest.mark.parametrize("stored", STORED_RUNS, ids=lambda run: "-".join(run.parts[-3:]))
def test_stored_runs_give_a_report_and_curves(tmp_path, stored):
    run = shutil.copytree(stored, tmp_path / "run")
    trial = json.loads((run / "summary.json").read_text())["trials"][0]
    written, table = report(run, play=False), curves(run)
    assert written["ranking"][0]["iqm"] is not None and not written["warnings"]
    text = Page(run / "report.html").text
    assert "by time" in text and "Entropy" in text
    assert ("No result has: KL" in text) != table.metric.str.contains("[/_]kl$").any()
    assert table.query("metric == 'return_mean'").value.iloc[-1] == trial["return_mean"]


def test_a_report_replaces_only_what_is_named_or_its_own(tmp_path):
    run, out = make_run(tmp_path, "a", {1: [5]}), tmp_path / "scores.html"
    theirs = [out.with_suffix(".csv"), tmp_path / "score-by-steps.pdf", run / "report.html"]
    for file in [out, *theirs]:
        file.write_text("mine")
    first, second = (report(run, out=out, figures=tmp_path) for _ in range(2))
    assert first == second and first["csv"] == str(tmp_path / "scores-2.csv")
    assert [report(run)["page"] for _ in range(2)] == [str(run / "report-2.html")] * 2
    assert [file.read_text() for file in theirs] == ["mine"] * 3 and out.read_text() != "mine"


def test_a_stored_run_with_ever_new_keys_is_read_in_little_memory(tmp_path):
    run = make_run(tmp_path, "a", {1: [5]}, iterations=1500)
    infos = ({f"map_{n}_{k}": 1 for k in range(5)} | {"zeal": n} for n in range(1500))
    write_rows(run, (row(n, 1.0, info=info) for n, info in enumerate(infos, 1)))
    report(run)
    assert 'value="info/zeal"' in (page := (run / "report.html").read_text())
    assert page.count('value="info/map_') < 500
    tracemalloc.start()
    table = curves(run)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table.metric.str.startswith("info/map_").sum() == 7500 and peak < 50e6


def test_an_endless_name_or_number_in_the_results_is_passed_over(tmp_path):
    run = make_run(tmp_path, "a", {1: [5]}, iterations=1)
    write_rows(run, [row(1, 5.0, info={"x" * 2000: {"a": 1}, "vast": 10**400, "cost": 2})])
    assert [name for name in curves(run).metric if name.startswith("info/")] == ["info/cost"]
