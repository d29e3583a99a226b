"""The final evaluation: what it picks, what it reports, and what is then deployed."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import yaml

import harness
from harness.checks.replanner import Replanner
from harness.inference import run_policy
from harness.inference.final import judge
from harness.runs import checkpoint
from harness.runs.directory import RunDirectory
from harness.runs.summary import Summary, TrialSummary
from tests.cases import judged as cases
from tests.checks.test_prepare import prepared_for
from tests.learning.test_thresholds import judged
from tests.reporting.runs import Page
from tests.support import CASES, case, write
from tests.training.test_runs import summary

AUTO = {"explore": "auto"}


def with_logits(snapshot, iteration, logits, **metadata):
    """A snapshot whose policy has those logits, whatever it sees."""
    parts = snapshot.policies["shared"]
    weights = {key: np.zeros_like(each) for key, each in parts["weights"].items()}
    (bias,) = (key for key, each in weights.items() if each.shape == (len(logits),))
    weights[bias][:] = logits
    policies = {"shared": parts | {"weights": weights}}
    return replace(
        snapshot, iteration=iteration, policies=policies, metadata=snapshot.metadata | metadata
    )


@pytest.fixture
def run_of(build, save):
    """A run with a checkpoint for each of some logits. Training scored the first one highest."""

    def run_of(config, *logits):
        (trainer := build(config)).step()
        folder, snapshot = RunDirectory(run := save(trainer)).trial("trial_000"), trainer.snapshot()
        shutil.rmtree(folder.path)
        for iteration, each in enumerate(logits, 1):
            folder.save(with_logits(snapshot, iteration, each, score=-iteration), "all")
        return run

    return run_of


def judged_by(run, episodes, *overrides):
    scores = harness.evaluate(run, overrides=[f"evaluation.final_episodes={episodes}", *overrides])
    return scores, summary(run)["trials"][0]["final"]


def test_fresh_episodes_pick_the_checkpoint_and_others_score_it(run_of):
    config = judged("Lever", {"noise": 1}, evaluation={"explore": True})
    run = run_of(config, [9, 0], [0, 9], [0, 0])
    assert harness.evaluate(run)["iteration"] == 1
    scores, final = judged_by(run, 50)
    assert scores["iteration"] == final["iteration"] == 2 and final["episodes"] == 50
    assert final["score"] == pytest.approx(4, abs=1) and final["score_sem"] == pytest.approx(
        2 / 50**0.5, rel=0.3
    )
    assert final["score"] != final["pick_score"] and final["info"] == {"pulls %_": 1}
    assert summary(run)["trials"][0]["best_checkpoint"].endswith("2")


def test_noise_alone_does_not_pick_an_older_checkpoint(run_of):
    run = run_of(judged("Lever", {"noise": 5}, evaluation={"explore": True}), *[[0, 0]] * 4)
    assert judged_by(run, 20)[1]["iteration"] == 4


def radios_return(policy):
    env, total = cases.TwoRadios(), 0
    for _ in range(20):
        policy.reset()
        actions = policy.act(env.reset()[0])
        while actions:
            step = env.step(actions)
            total, actions = total + sum(step[1].values()), policy.act(*step)
    return total / 20


def test_a_policy_that_relies_on_chance_samples_wherever_it_is_deployed(run_of, tmp_path):
    run = run_of(judged("TwoRadios", evaluation=AUTO), [0, 0])
    scores, final = judged_by(run, 20)
    assert scores["explore"] and final["explore"] and scores["return_mean"] > 8
    harness.export(run, export := tmp_path / "export")
    for load, path in (
        (harness.load_policy, run),
        (harness.load_policy, export),
        (run_policy.Policy, export),
    ):
        assert radios_return(load(path, seed=0)) > 8
        assert radios_return(load(path, explore=False)) == 0
    assert harness.evaluate(run, explore=False)["return_mean"] == 0


def test_greedy_actions_are_kept_where_they_score_better(run_of, tmp_path):
    run = run_of(judged("Lever", evaluation=AUTO), [0, 0.5])
    scores, final = judged_by(run, 10)
    assert (scores["explore"], final["explore"], scores["return_mean"]) == (False, False, 4)
    harness.export(run, export := tmp_path / "export")
    for policy in harness.load_policy(run), harness.load_policy(export), run_policy.Policy(export):
        assert {policy.act({"agent": cases.BLANK})["agent"] for _ in range(30)} == {1}
    assert harness.evaluate(run, explore=True)["return_mean"] < 3.5


HIGHER_WINS = {"pays": [[0, -1, -1], [1, 0, -1], [1, 1, 0]]}


@pytest.mark.parametrize(
    ("args", "logits", "expected"),
    [
        ({}, [[0, 0.7, 0], [0, 0.69, 0]], (2, True)),
        (HIGHER_WINS, [[0, 0, 0], [0, 0, 2]], (2, False)),
        (HIGHER_WINS, [[0, 0, 2], [2, 0, 0]], (1, False)),
    ],
    ids=["greedy could be exploited", "greedy never loses", "the older one wins"],
)
def test_self_play_takes_the_newest_unless_it_is_beaten(run_of, args, logits, expected):
    _, final = judged_by(run_of(judged("Game", args, self_play=True, evaluation=AUTO), *logits), 40)
    assert (final["iteration"], final["explore"]) == expected


def test_greedy_players_that_repeat_a_game_get_no_narrow_interval(run_of):
    run = run_of(judged("Game", HIGHER_WINS), [2, 0, 0], [0, 0, 2])
    (match,) = harness.evaluate(f"{run}@2", against=f"{run}@1", episodes=50)["matches"]
    assert (match["games"], match["win_rate"]) == (100, 1) and match["win_interval"][0] < 0.5
    (match,) = harness.evaluate(f"{run}@2", against=f"{run}@1", episodes=50, explore=True)[
        "matches"
    ]
    assert match["win_interval"][0] > 0.7


@pytest.mark.parametrize("moves_on", ["reset", "step"])
def test_it_sees_the_days_that_one_copy_would(run_of, moves_on):
    assert judged_by(run_of(judged("Days", {"moves_on": moves_on}), [0, 0]), 30)[1]["score"] == 4.5


def test_baselines_play_the_same_episodes_and_stay_with_the_run(run_of, tmp_path, cli):
    run = run_of(judged("Lever", {"noise": 3}), [0, 0], [0, 9])
    other = shutil.copytree(run, tmp_path / "other")
    _, before = judged_by(run, 12)
    (project := tmp_path / "project").mkdir()
    shutil.copy(CASES / "judged.py", project / "rules.py")
    named = {
        "never": "rules.py:never",
        "two": "rules.py:FirstTwo",
        "same": f"{other}@2",
        "chance": "random",
    }
    shown = cli(
        "evaluate", run, *(f"--set=baselines.{k}={v}" for k, v in named.items()), cwd=project
    )
    assert "The policy is better than the baseline two: the difference is 2 (95%" in shown.stdout
    assert "can't be told from the baseline same" in shown.stdout
    shutil.rmtree(project)

    final, scores = summary(run)["trials"][0]["final"], harness.evaluate(run)
    assert final | {"baselines": {}} == before
    for found, own in (final["baselines"], final["score"]), (scores["baselines"], scores["score"]):
        for name, gap in {"never": 4, "two": 2, "same": 0}.items():
            assert [found[name][key] for key in ("difference", "low", "high")] == pytest.approx(
                [gap] * 3
            )
            assert found[name]["score"] == pytest.approx(own - gap)
        assert found["chance"]["low"] < 2 < found["chance"]["high"]

    shutil.rmtree(other)
    assert "The baseline same is left out" in harness.evaluate(run)["warnings"][0]
    cli("evaluate", run, "--grid", "env.args.length=4,6", "--csv", table := tmp_path / "grid.csv")
    rows = [row for row in csv.DictReader(table.open()) if row["baseline"] == "two"]
    assert [float(row["difference"]) for row in rows] == pytest.approx([2, 4])


def test_a_baseline_can_have_a_script_for_each_policy_and_an_instance_for_each_agent(build, save):
    policies = {"first": {"agents": "a"}, "second": {"agents": "b"}}
    mixed = {"first": case("judged.py:always"), "second": case("judged.py:never")}
    baselines = {"mixed": mixed, "own": case("judged.py:OwnChannel"), "same": mixed["first"]}
    run = save(build(judged("TwoRadios", policies=policies, baselines=baselines)))
    found = harness.evaluate(run, episodes=2)["baselines"]
    assert {name: each["score"] for name, each in found.items()} == {
        "mixed": 20,
        "own": 20,
        "same": 0,
    }


def test_a_baseline_is_bound_by_the_masks_of_a_method(build, save):
    run = save(build(judged("Guarded", baselines={"chance": "random"})))
    assert harness.evaluate(run)["baselines"]["chance"]["returns"] == [2] * 20


def test_a_baseline_takes_only_the_learners_agents_and_lower_can_be_better(build, save):
    policies = {
        "first": {"agents": "a"},
        "second": {"agents": "b", "fixed": case("judged.py:never")},
    }
    config = judged("TwoRadios", policies=policies, baselines={"rule": case("judged.py:always")})
    config |= {"score": {"metric": "return_mean", "mode": "min"}, "evaluation": {"explore": True}}
    rule = harness.evaluate(save(build(config)))["baselines"]["rule"]
    assert (rule["score"], rule["policies"]["first"]["return_mean"]) == (20, 10)
    assert rule["high"] < 0 and rule["verdict"] == "better"


@pytest.mark.parametrize(
    ("baselines", "expected"),
    [
        (["judged.py:always"], "must give each one a name"),
        ({"rule": case("judged.py:alway")}, r"baselines\.rule: .* Did you mean always"),
        ({"rule": case("judged.py")}, r"baselines\.rule: There is no run"),
        (
            {"rule": case("judged.py:broken")},
            r"(?s)baselines\.rule raised an exception.*no such key",
        ),
        ({"rule": case("judged.py:full_throttle")}, r"baselines\.rule gave \[100\] for agent"),
        ({"rule": case("judged.py:Lever")}, r"needs __call__\(\) or act\(\)"),
        ({"rule": {"other": "random"}}, "a player for each trainable policy"),
    ],
)
def test_a_baseline_that_cannot_play_is_refused_before_training(tmp_path, baselines, expected):
    with pytest.raises(harness.ConfigError, match=expected):
        harness.check(write(tmp_path, judged("Lever", baselines=baselines)))


def test_a_baseline_that_cannot_play_is_not_stored(run_of):
    run = run_of(judged("Lever"), [0, 0])
    before = (run / "experiment.yaml").read_text()
    with pytest.raises(harness.ConfigError, match="no such key"):
        harness.evaluate(run, overrides=[f"baselines.rule={case('judged.py:broken')}"])
    assert (run / "experiment.yaml").read_text() == before


def test_a_crash_leaves_the_run_as_it_was_and_a_run_in_training_is_not_written_to(run_of):
    run = run_of(judged("Lever", {"crashes_alone": True}), [0, 0])
    with pytest.raises(harness.TrialError, match=r"(?s)died without an exception.*os\._exit\(3\)"):
        judged_by(run, 2)
    assert summary(run)["trials"][0]["final"] is None
    with RunDirectory(run).held():
        scores = harness.evaluate(run, overrides=["baselines.chance=random"])
    assert (
        "Another process is training" in scores["warnings"][0] and "chance" in scores["baselines"]
    )
    assert "chance" not in (run / "experiment.yaml").read_text()


def test_all_who_are_compared_count_an_info_by_one_rule(run_of):
    baselines = {"lazy": case("judged.py:never"), "eager": case("judged.py:always")}
    run = run_of(judged("Delivers", score="info/delivered", baselines=baselines), [30, 0])
    for found in judged_by(run, 6):
        scores = {name: each["score"] for name, each in found["baselines"].items()}
        assert (found["score"], scores) == (0.1, {"lazy": 0.1, "eager": 1})


def test_an_episode_that_fails_is_left_out_for_all(run_of):
    run = run_of(judged("Troubled", baselines={"rule": case("judged.py:never")}), [9, 0], [0, 9])
    scores, final = judged_by(run, 50)
    assert 35 < final["episodes"] == final["baselines"]["rule"]["episodes"] < 50
    assert (final["score"], final["baselines"]["rule"]["difference"]) == (1, 1)
    assert "leaves out" in scores["warnings"][0] and "lost the licence" in scores["warnings"][0]


@pytest.mark.parametrize(("share", "episodes"), [(0.5, 20), (0.05, 8)], ids=["choosing", "scoring"])
def test_greedy_play_that_gets_stuck_is_not_deployed(run_of, share, episodes):
    run = run_of(judged("Troubled", {"trouble": "loops", "share": share}, evaluation=AUTO), [0, 1])
    scores, final = judged_by(run, episodes)
    assert final["explore"] and final["episodes"] == episodes
    assert "greedy play. An episode has not ended in 1,000 steps" in scores["warnings"][0]


@pytest.mark.parametrize(("script", "cause"), [("crashing", "died"), ("hanging", "took no step")])
def test_a_baseline_that_crashes_or_hangs_costs_the_policy_nothing(
    run_of, monkeypatch, script, cause
):
    monkeypatch.setattr(judge, "MIN_PATIENCE", 4)
    baselines = {"bad": case(f"judged.py:{script}"), "good": case("judged.py:never")}
    run = run_of(judged("Lever", baselines=baselines), [0, 30])
    with pytest.raises(harness.TrialError, match=rf"(?s)baseline bad\..*{cause}.*in {script}"):
        judged_by(run, 8)
    final = summary(run)["trials"][0]["final"]
    assert final["score"] == 4 and list(final["baselines"]) == ["good"]


@pytest.mark.ray
def test_a_slow_baseline_costs_the_policy_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(judge, "MIN_SECONDS", 24)
    config = judged("Lever", {"length": 100}, baselines={"slow": case("judged.py:dawdling")})
    config |= {"stop": {"iterations": 1}, "report": {"play": False}}
    config["evaluation"] = {"explore": True}
    trained = cli("train", write(tmp_path, config), "--out", run := tmp_path / "run")
    assert "had no time for the baseline slow" in trained.stdout
    final = summary(run)["trials"][0]["final"]
    assert final["episodes"] > 0 and not final["baselines"]


def test_a_stored_final_evaluation_refuses_settings_that_it_would_ignore(run_of):
    with pytest.raises(harness.ConfigError, match=r"would ignore --set evaluation\.explore"):
        judged_by(run_of(judged("Lever"), [0, 0]), 5, "evaluation.explore=true")


def test_a_released_run_that_is_better_greedy_stays_greedy(run_of, cli, tmp_path):
    run = run_of(judged("Lever", evaluation={"explore": True}), [0, 0.5])
    stored = yaml.safe_load((run / "experiment.yaml").read_text())
    del stored["format"], stored["evaluation"]["final_episodes"]
    write(run, stored)
    assert "no final evaluation" in harness.export(run, tmp_path / "early")["warnings"][0]
    assert "greedy" in cli("evaluate", run).stderr.partition("fresh episodes")[2]
    assert summary(run)["trials"][0]["final"]["score"] == 4
    assert not harness.export(run, tmp_path / "late")["warnings"]


def test_only_the_latest_pick_is_marked_to_be_kept(run_of):
    run = run_of(judged("Lever"), [0, 9], [9, 0], [0, 0])
    folder = RunDirectory(run).trial("trial_000")
    checkpoint.amend(folder.checkpoints()[0][1].path, {"picked": True})
    judged_by(run, 10)
    assert [each.was_picked for each in folder.checkpoints()[0]] == [True, False, False]


def test_it_may_take_a_tenth_of_the_training_time_or_five_seconds():
    def allowed(*seconds, at_once):
        trials = [TrialSummary("", {}, 0, "", seconds=each) for each in seconds]
        return judge.time_allowed(Summary("", "", "", trials=trials), at_once)

    assert allowed(3, at_once=1) == 5 and allowed(600, at_once=4) == 60
    assert allowed(*[100] * 8, at_once=2) == 40 and allowed(*[0.1] * 1000, at_once=2) == 50


@pytest.mark.ray
def test_it_says_so_when_the_time_allows_too_few_episodes(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(judge, "MIN_SECONDS", 0.5)
    config = judged("Lever", {"length": 10**5}, stop={"iterations": 1}, report={"play": False})
    trained = cli("train", write(tmp_path, config), "--out", run := tmp_path / "run")
    assert trained.returncode == 0 and "time allowed no episode" in trained.stdout
    assert summary(run)["trials"][0]["final"] is None


@pytest.mark.ray
def test_a_sweep_is_ranked_on_common_arguments_beside_its_baseline(cli, tmp_path):
    space = {"env.args.bonus": {"grid": [5, 0]}, "training.lr": {"grid": [1e-9]}}
    config = judged("Lever", {"noise": 1}, search={"space": space}, seeds=[0, 1, 2], name="=sweep")
    config |= {"evaluation": {"final_episodes": 30, "explore": True}, "report": {"play": False}}
    config |= {"stop": {"iterations": 8}, "baselines": {"rule_1": case("judged.py:always")}}
    config["training"].pop("lr", None)
    trained = cli("train", write(tmp_path, config), "--out", run := tmp_path / "run")
    assert trained.returncode == 0, trained.stderr
    assert (
        "To judge all on one, train or resume with --set evaluation.args.bonus=" in trained.stdout
    )
    assert "over 3 seeds, is worse than the baseline rule_1" in trained.stdout
    assert "has levelled off at" in trained.stdout
    assert [round(t["final"]["score"], -1) for t in summary(run)["trials"]] == [20] * 3 + [0] * 3

    assert cli("resume", run, "--set", "evaluation.args.bonus=1").returncode == 0
    trials = summary(run)["trials"]
    assert all(t["final"]["score"] == pytest.approx(6, abs=1.5) for t in trials)
    written = harness.report(run, table=tmp_path / "paper.tex", columns=["info/pulls %_", "score"])
    first, second = written["ranking"]
    assert second["versus_first"] == "can't tell" and first["final"]
    best = summary(run)["best_trial"]
    assert (
        best == harness.evaluate(run, episodes=1)["trial"] in [s["trial"] for s in first["seeds"]]
    )
    (listed,) = json.loads(cli("ls", run, "--json").stdout)["runs"]
    assert listed["best_score"] == trials[int(best[-1])]["final"]["score"]

    rows = list(csv.DictReader((tmp_path / "paper.csv").open(encoding="utf-8-sig")))
    assert [(row["kind"], row["seeds"]) for row in rows] == [("configuration", "3")] * 2 + [
        ("baseline", "")
    ]
    assert float(rows[2]["info/pulls %_"]) == 1 and float(rows[0]["score_low"]) == pytest.approx(
        first["interval"][0]
    )
    latex = (tmp_path / "paper.tex").read_text()
    assert r"pulls \%\_ & score \\" in latex and r"rule\_1 &  & $1.0" in latex
    assert (run / "table.tex").exists() and "baseline" in (run / "report.csv").read_text()
    page = run / "report.html"
    assert (
        "Baseline rule_1" in Page(page).text
        and page.read_text().count('"Baseline rule_1, with') >= 4
    )
    with pytest.raises(harness.ConfigError, match="Did you mean info/pulls"):
        harness.report(run, table=tmp_path / "paper", columns=["info/puls %_"])

    lowest = ("score={metric: return_mean, mode: min}", "evaluation.args={}")
    assert cli("resume", run, *(f"--set={each}" for each in lowest)).returncode == 0
    trials = {each["id"]: each["final"] for each in summary(run)["trials"]}
    best, (first, _) = summary(run)["best_trial"], harness.report(run)["ranking"]
    own = [trials[each["trial"]]["pick_score"] for each in first["seeds"]]
    assert trials[best]["mode"] == "min" and trials[best]["pick_score"] == min(own)


def test_one_lucky_seed_does_not_make_its_configuration_the_best():
    scores = {1: [9, 0, 0], 2: [4, 5, 4]}
    trials = [
        TrialSummary(f"{lr}/{seed}", {"lr": lr}, seed, "", "finished", score=score)
        for lr, own in scores.items()
        for seed, score in enumerate(own)
    ]
    assert Summary("", "", "", trials=trials).ranked()[0].id == "2/1"


def test_changed_bounds_leave_the_trained_scale(build, save):
    config = judged("Radar")
    config["training"]["lr"] = 0.02
    trainer = build(config)
    while trainer.step().return_mean < 0.95:
        assert trainer.iteration < 60
    scores = harness.evaluate(save(trainer), overrides=["env.args.reach=100"])
    assert (scores["return_mean"], scores["warnings"]) == (1, [])


def test_every_trial_from_init_from_keeps_the_trained_scale(build, save, tmp_path):
    config = judged("Radar") | {"init_from": str(save(build(judged("Radar"))))}
    config["search"] = {"space": {"env.args.reach": {"grid": [20, 100]}}}
    prepared = prepared_for(tmp_path, config)
    invented = prepared.study.with_params(prepared.study.trials[0], {"env.args.reach": 50})
    specs = [*prepared.specs.values(), Replanner(prepared, print).spec_for(invented)]
    (initial := tmp_path / "initial").mkdir()  # What a resume starts further trials from.
    checkpoint.write(prepared.initial, initial)
    specs += prepared_for(tmp_path, config | {"init_from": str(initial)}).specs.values()
    seen = [each.layout.policies["shared"].observations.encode([[10.0]], str) for each in specs]
    assert [each.item() for each in seen] == [1] * 5


def test_changed_action_bounds_leave_the_trained_scale_but_bind_no_script(build, save):
    run = save(build(judged("Throttle")))
    (usual,) = harness.evaluate(run, episodes=1)["returns"]
    with RunDirectory(run).held():
        overrides = ["env.args.most=100", f"baselines.full={case('judged.py:full_throttle')}"]
        wider = harness.evaluate(run, episodes=1, overrides=overrides)
    assert (wider["returns"], wider["baselines"]["full"]["score"]) == ([usual], 100)
    narrower = harness.evaluate(run, episodes=1, overrides=["env.args.most=2"])
    assert narrower["returns"] == [2] and "cut off" in narrower["warnings"][0]
