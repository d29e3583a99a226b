"""Rankings and tables of made-up final evaluations."""

import csv

import harness
from harness.estimates import Estimate
from harness.runs.directory import RunDirectory
from harness.runs.final import Final
from harness.runs.summary import Summary
from tests.reporting.runs import make_run


def judged_run(folder, episodes, picks=None, **settings):
    """For each learning rate, the episodes' scores of both its seeds, and their pick score."""
    scores = {rate: [1, 1] for rate in episodes}
    run = make_run(folder, folder.name, scores, over="training.lr", **settings)
    summary = Summary.read(run / "summary.json")
    for trial in summary.trials:
        own = episodes[rate := trial.params["training.lr"]]
        mean, sem, size = Estimate.of(own)
        figures = {"episodes": size, "score": mean, "score_sem": sem, "blocks": own}
        trial.final = Final(iteration=2, pick_score=(picks or {}).get(rate, mean), **figures)
    RunDirectory(run).write_json("summary.json", summary.to_json())
    return run


def ranking(*runs):
    return harness.report(*runs, out=runs[0].parent / "page.html", play=False)["ranking"]


def test_seeds_that_agree_prove_no_more_than_their_episodes_do(tmp_path):
    hard = [0, 100] * 10
    lucky = judged_run(tmp_path / "a", {0.1: [*hard[:-2], 100, 100], 0.2: hard})
    steady = judged_run(tmp_path / "b", {0.1: [each + 1 for each in hard], 0.2: hard})
    assert [ranking(run)[1]["versus_first"] for run in (lucky, steady)] == ["can't tell", "worse"]


def test_a_run_keeps_its_order_beside_others(tmp_path):
    run = judged_run(tmp_path / "a", {0.1: [1, 2], 0.2: [2, 3]}, picks={0.1: 9})
    alike = judged_run(tmp_path / "b", {0.3: [0, 1]})
    other = judged_run(tmp_path / "c", {0.4: [0, 1]}, env={"source": "CartPole-v1"})
    for runs in [run], [run, alike], [run, other]:
        rates = [each["params"]["training.lr"] for each in ranking(*runs)]
        assert [rate for rate in rates if rate < 0.25] == [0.1, 0.2]


def test_the_table_marks_a_row_whose_seeds_ended_early(tmp_path):
    run = judged_run(tmp_path / "a", {0.1: [1, 2]}, status="interrupted")
    harness.report(run, table=tmp_path / "paper", play=False)
    (row,) = csv.DictReader((tmp_path / "paper.csv").open(encoding="utf-8-sig"))
    assert row["notes"].startswith("seed 0 interrupted at iteration 2; seed 1")
    assert r"\footnotesize $^{1}$ seed 0 interrupted" in (tmp_path / "paper.tex").read_text()
