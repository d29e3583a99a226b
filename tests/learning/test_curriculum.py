"""Curricula, random arguments, and evaluation with other arguments."""

from itertools import pairwise

import numpy as np
import pytest

from harness import ConfigError, check, evaluate
from harness.runs.score import Score
from tests.backends.support import sample, settings
from tests.support import write
from tests.training.test_resume import rows
from tests.training.test_runs import summary


def stages(*levels, **others):
    listed = [{"args": {"level": level}, "until": level} for level in levels]
    del listed[-1]["until"]
    return {"stages": listed} | others


def levels(name="Levels", args=None, **sections):
    return settings(f"levels.py:{name}", args=args) | sections


def randomized(name="Levels", **sections):
    config = levels(name, **sections)
    config["env"]["randomize"] = {"level": {"uniform": [2, 3]}}
    return config


@pytest.mark.parametrize("sampler", ["columnar", "rllib"])
@pytest.mark.parametrize(("name", "is_told"), [("Levels", 0), ("Settable", 1), ("TakesADict", 1)])
def test_each_stage_begins_between_episodes_and_has_its_own_window(build, sampler, name, is_told):
    config = levels(name, {"length": 16}, curriculum=stages(4, 2, 1, metric="info/level"))
    trainer = build(config, sampler=sampler, envs_per_runner=2)
    # With RLlib's sampler, it takes three iterations to confirm a stage.
    expected = [*sorted([0, 1] * (3 if sampler == "rllib" else 1)), 2, 2]
    results = [trainer.step().row() for _ in expected]
    assert [each["curriculum_stage"] for each in results] == expected
    assert [each["return_mean"] for each in results] == [4 >> stage for stage in expected]
    assert [each["info"]["level"] for each in results] == [4 >> stage for stage in expected]
    assert results[-1]["episodes"] == len(expected) * 120 // 16
    assert (results[-1]["info"]["stats/episodes"] > 10) == is_told


@pytest.mark.ray
def test_appos_batch_from_before_a_stage_does_not_count_for_it(build):
    trainer = build(
        levels(algorithm="APPO", curriculum=stages(4, 2, 1)), env_runners=1, sample_ahead=1
    )
    seen = [
        (each["curriculum_stage"], each["score"])
        for each in (trainer.step().row() for _ in range(5))
    ]
    assert seen == [(0, 4), (1, None), (1, 2), (2, None), (2, 1)]


@pytest.mark.parametrize(
    ("curriculum", "until", "expected"),
    [
        ({"metric": "env_steps"}, 240, [0, 0, 1, 1]),
        ({"metric": "iterations"}, 3, [0, 0, 0, 1]),
        ({"metric": "policies/shared/return_mean"}, 4, [0, 1, 1, 1]),
        ({"metric": "evaluation/score"}, 4, [0, 0, 0, 1]),
        ({"min_episodes": 200}, 4, [0, 0, 1, 1]),
        ({"metric": "info/stats/episodes", "mode": "min"}, 10, [0, 0, 0, 0]),
        ({"mode": "min"}, 5, [0, 1, 1, 1]),
        ({}, 5, [0, 0, 0, 0]),
    ],
)
def test_when_a_stage_is_passed(build, curriculum, until, expected):
    config = levels(curriculum=stages(4, 1, **curriculum), evaluation={"every": 3})
    config["curriculum"]["stages"][0]["until"] = until
    trainer = build(config)
    assert [trainer.step().row()["curriculum_stage"] for _ in expected] == expected


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ([{"wind": 1}, {"wind": 2}], [1, 2]),
        ([{"wind": 1, "level": 10}, {"wind": 2, "level": 20}], [11, 22]),
        ([{"level": 10}, {}], [10, 0]),
    ],
)
def test_what_set_task_does_not_take_goes_to_a_new_copy(build, args, expected):
    trainer = build(
        levels("Windy", curriculum={"stages": [{"args": args[0], "until": 0}, {"args": args[1]}]})
    )
    assert [trainer.step().row()["return_mean"] for _ in args] == expected


def test_an_argument_that_set_task_does_not_read_goes_to_a_new_copy(build):
    listed = [{"args": {"bonus": 0}, "until": 0}, {"args": {"bonus": 100}}]
    trainer = build(levels("ReadsPart", {"level": 2}, curriculum={"stages": listed}))
    assert [trainer.step().row()["return_mean"] for _ in listed] == [2, 102]


@pytest.mark.parametrize(
    ("name", "is_rebuilt"),
    [
        ("TakesANumber", True),
        ("TaskSettable", True),
        ("HasAnotherTask", True),
        ("ToldWithGetTask", False),
        ("TakesASpec", False),
        ("KeepsTheDict", True),
        ("CopiesItsTask", True),
    ],
)
def test_what_set_tasks_parameter_stands_for_is_found_out(build, name, is_rebuilt):
    trainer = build(levels(name, curriculum=stages(4, 2, metric="info/level")))
    assert not trainer.spec.layout.refusals + trainer.spec.layout.notes
    results = [trainer.step().row() for _ in range(2)]
    assert [each["return_mean"] for each in results] == [4, 2]
    assert (results[1]["info"]["stats/episodes"] < 120) == is_rebuilt


def test_a_checkpoint_from_before_a_policys_first_stage_can_be_evaluated(build, save):
    stages = [{"args": {"has_shop": False}, "until": 9}, {"args": {"has_shop": True}}]
    config = settings("quirks.py:District") | {"curriculum": {"stages": stages}}
    trainer = build(config | {"policies": {name: {"agents": name} for name in ("house", "shop")}})
    assert trainer.step().row()["policies"]["shop"]["rows"] == 0
    assert evaluate(save(trainer), episodes=1)["return_mean"] == 1


def test_a_metric_that_never_comes_is_named(build):
    trainer = build(levels(curriculum=stages(4, 1, metric="info/levl")))
    assert "Did you mean info/level?" in trainer.spec.layout.notes[0]


def test_airnet_grows_while_other_copies_finish_their_episodes(build):
    sizes = [{"args": {"aircraft": 3}, "until": 0}, {"args": {"aircraft": 9}}]
    config = levels(
        curriculum={"stages": sizes}, model={"critic": "central", "encoder": "attention"}
    )
    config["env"] = {"source": "airnet", "args": {"max_steps": 7, "stations": 1}, "agent_id": True}
    config["training"]["train_batch_size"] = 50
    config["policies"] = {"bs": {"agents": "bs_*"}, "ac": {"agents": "ac_*"}}
    trainer = build(config, envs_per_runner=3)
    assert len(trainer.spec.layout.policies["ac"].agent_ids) == 9
    results = [trainer.step().row()["policies"] for _ in range(3)]
    assert [each["bs"]["rows"] for each in results] == [50] * 3
    assert results[0]["ac"]["rows"] <= 3 * 50 < results[1]["ac"]["rows"]
    assert 7 * 50 < results[2]["ac"]["rows"] <= 9 * 50


@pytest.mark.parametrize("name", ["Levels", "Settable"])
def test_arguments_are_drawn_for_each_episode_from_the_seed(build, name):
    def draws(**start):
        trainer = build(randomized(name), envs_per_runner=2, **start)
        return sample(trainer, 100)["shared"].columns["rewards"]

    first = draws()
    assert len(set(first)) == 100 and 2 <= first.min() < 2.1 and 2.9 < first.max() <= 3
    assert np.array_equal(first, draws())
    assert set(first).isdisjoint([*draws(seed=1), *draws(first_iteration=5)])


def test_evaluation_has_the_same_draws_each_time_unless_its_args_pin_them(build, save):
    trainer = build(randomized(evaluation={"every": 1}))
    assert trainer.step().row()["evaluation"] == trainer.step().row()["evaluation"]
    trainer = build(randomized(evaluation={"every": 1, "args": {"level": 7}}))
    result = trainer.step().row()
    assert result["return_mean"] < 3 and result["evaluation"]["return_mean"] == 7
    scores = evaluate(run := save(trainer), episodes=2)
    assert (scores["return_mean"], scores["changed_args"]) == (7, {"level": 7})
    assert evaluate(run, episodes=2, overrides=["env.args.level=9"])["return_mean"] == 9
    drawn = evaluate(run, episodes=3, overrides=["evaluation.args={}"])
    assert len(set(drawn["returns"])) == 3 and drawn["returns"] == drawn["random"]["returns"]


def test_a_central_critic_does_not_stop_evaluation_with_more_agents(build):
    config = levels(model={"critic": "central"}, evaluation={"every": 1, "args": {"aircraft": 6}})
    config["env"] = {"source": "airnet", "args": {"aircraft": 2, "max_steps": 3}, "normalize": True}
    assert build(config).step().row()["evaluation"]["episodes"] == 10


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (levels("Growing", curriculum=stages(1, 2)), "stages.1 changes the observation space"),
        (levels("Growing", evaluation={"args": {"level": 2}}), "evaluation.args changes the obs"),
        (
            levels()
            | {"env": levels("Growing")["env"] | {"randomize": {"level": {"choice": [1, 2]}}}},
            r"env.randomize.level at \d changes the observation space",
        ),
        (levels(curriculum={"stages": [{}, {}]}), "stages.0 needs `until`"),
        (levels(curriculum={"stages": [{"until": 1}]}), "no stage follows"),
        (levels(curriculum={"stages": []}), "curriculum.stages is"),
        (levels(curriculum={"metric": "score"}), "curriculum.stages is missing"),
        (levels(curriculum=stages(1, 2, metric="succes")), "which is not a metric"),
        (levels(curriculum=stages(1, 2, metric="evaluation/score")), "set evaluation.every"),
        (levels(curriculum={"stages": [{"untill": 1}, {}]}), "Did you mean until"),
        (
            levels(curriculum={"stages": [{"until": 1}, {"args": {"levl": 2}}]}),
            "With curriculum.stages.1: .* Did you mean level",
        ),
        (levels("Settable", curriculum={"stages": [{"args": {"levl": 2}}]}), "Did you mean level"),
        (levels("OnlyTold", curriculum=stages(1, 2)), "name that argument task"),
        (levels(curriculum=stages(1, 2, metric="callbacks/x")), "there are no callbacks"),
        (
            levels(curriculum=stages(1, 2, metric="policies/shard/kl")),
            "none of the policies shared",
        ),
        (randomized(curriculum=stages(1, 2)), "env.randomize draws it"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, config, expected):
    with pytest.raises(ConfigError, match=expected):
        check(write(tmp_path, config), overrides=["resources.gpu=none"])


@pytest.mark.parametrize(
    ("config", "cause"),
    [(levels(curriculum=stages(1, 2)), "every stage"), (randomized(), "env.randomize")],
)
def test_an_override_that_stages_or_draws_replace_is_refused(tmp_path, config, cause):
    overrides = ["resources.gpu=none", "env.args.level=3", "env.args.length=2"]
    with pytest.raises(ConfigError, match=f"level=3 has no effect on env.args.level: {cause}"):
        check(write(tmp_path, config), overrides=overrides)


@pytest.mark.ray
def test_stages_and_draws_reach_every_runner(build):
    config = levels(curriculum=stages(4, 2, 1, metric="info/level"))
    config["env"]["randomize"] = {"length": {"choice": [1, 2]}}
    trainer = build(config, env_runners=2, envs_per_runner=2)
    results = [trainer.step().row() for _ in range(3)]
    assert [each["return_mean"] for each in results] == [4, 2, 1]
    assert all(each["live_runners"] == 2 and 1 < each["episode_len_mean"] < 2 for each in results)


def test_a_search_prefers_any_score_in_a_later_stage():
    pairs = [(2, -1e4), (2, 1e4), (2, 1e4 + 1), (1, -1e4), (0, 0)]
    scores = [Score(value, stages_left=left) for left, value in pairs]
    numbers = [each.as_number(has_stages=True) for each in scores]
    assert all(a < b for a, b in pairwise(scores)) and numbers == sorted(set(numbers))
    assert Score(7, "min").as_number(has_stages=False) == -7


@pytest.mark.ray
def test_a_curriculum_runs_on_a_remote_runner_and_survives_a_resume(cli, tmp_path):
    config = levels(curriculum=stages(9, 5, 2), stop={"iterations": 2, "score": 1})
    config["env"]["randomize"] = {"length": {"choice": [1, 2]}}
    config |= {"checkpoint": {"keep": 1}, "resources": {"gpu": "none", "env_runners": 1}}
    config["report"] = {"play": False}
    trained = cli("train", write(tmp_path, config), "--out", run := tmp_path / "run")
    assert trained.returncode == 0, trained.stderr
    assert "has passed stage 0 in iteration 1" in trained.stdout
    assert "stage 1, iteration 2" in trained.stdout
    assert "has got to stage 1, and its last is 2" in trained.stdout

    resumed = cli("resume", run, "--set", "stop.iterations=9")
    assert resumed.returncode == 0, resumed.stderr
    # stop.score counts only in the last stage.
    assert [(r["curriculum_stage"], r["score"]) for r in rows(run)] == [(0, 9), (1, 5), (2, 2)]
    assert all(1 < row["episode_len_mean"] < 2 for row in rows(run))
    assert summary(run)["trials"][0]["best_checkpoint"].endswith("3")
    assert [evaluate(run, iteration=n)["return_mean"] for n in (1, 2, None)] == [9, 5, 2]
    assert "Stage 2" in (run / "report.html").read_text()
