"""The live return is recent, flags count by episode, and luck meets no threshold."""

import pytest

from harness import ConfigError, check, evaluate
from harness.runs.score import Score
from harness.runs.score_track import ScoreTrack
from harness.runs.trial_directory import TrialDirectory, best_of
from tests.backends.support import settings
from tests.runs.test_trial_directory import iterations, snapshot
from tests.support import case, made_up_result, warned, write


def judged(name, args=None, /, **sections):
    return settings(f"judged.py:{name}", args=args) | sections


def test_the_return_is_of_the_last_two_iterations_unless_a_window_is_written(build):
    def returns(**reporting):
        config = settings("scored.py:Outcomes", args={"length": 120})
        config["rllib"] = config.get("rllib", {}) | {"reporting": reporting}
        trainer = build(config)
        return [(r.return_mean, r.score_age) for r in (trainer.step() for _ in range(11))]

    # The episodes end in iterations 1, 4, 7, 10 and 11.
    long = [(360, None), (360, 1), (360, 2)]
    assert returns() == [(120, None), (120, 1), (120, 2), *long, *long, (360, None), (240, None)]
    assert returns(metrics_num_episodes_for_smoothing=100)[-1] == (264, None)


@pytest.mark.parametrize("rule", ["score", "return"])
def test_the_first_episodes_to_end_stop_nothing(build, rule):
    trainer = build(judged("Lucky", stop={rule: 0.95}), envs_per_runner=8)
    results = [trainer.step() for _ in range(12)]
    assert results[0].return_mean == 1 and not any(each.reached for each in results)
    assert warned(results[0].row(), f"stop.{rule} was met with 1, but 10 fresh episodes gave")


@pytest.mark.parametrize("sampler", ["columnar", "rllib"])
def test_nor_do_they_in_many_iterations_while_the_long_ones_run(build, sampler):
    config = judged("Lucky", {"length": 100, "within": 40}, stop={"score": 0.7})
    config["training"]["train_batch_size"] = 120
    trainer = build(config, sampler=sampler, envs_per_runner=40)
    results = [trainer.step() for _ in range(40)]
    assert [each.return_mean for each in results].count(1) > 10
    assert not any(each.reached for each in results)


def test_the_first_episodes_to_end_pass_no_stage(build):
    stages = {"stages": [{"until": 0.95}, {"args": {"level": 1}}]}
    trainer = build(judged("Lucky", curriculum=stages), envs_per_runner=8)
    assert {trainer.step().curriculum_stage for _ in range(12)} == {0}


@pytest.mark.parametrize(("chance", "goal", "is_met"), [(0.85, 0.95, 0), (0.85, 0.6, 1), (1, 1, 1)])
def test_a_rate_near_its_threshold_is_played_until_it_is_known(build, chance, goal, is_met):
    config = judged("Lucky", {"chance": chance, "length": 60}, stop={"score": goal})
    for seed in range(3):
        trainer = build(config, seed, envs_per_runner=4)
        assert any(trainer.step().reached for _ in range(15)) == is_met


def test_stop_return_leaves_out_the_opponents(build):
    policies = {"a": {"agents": "a"}, "b": {"agents": "b", "fixed": "random"}}
    args = {"pays": [[1] * 3] * 3}
    result = build(judged("Game", args, policies=policies, stop={"return": 0.5})).step()
    assert (result.return_mean, result.reached) == (0, {"return": 0.5})


def test_self_play_has_no_return_to_stop_at(tmp_path):
    config = judged("Game", self_play=True, stop={"return": 1})
    with pytest.raises(ConfigError, match=r"stop\.score is the rating"):
        check(write(tmp_path, config))


@pytest.mark.ray
def test_an_iteration_that_would_overrun_stop_time_is_not_begun(cli, tmp_path):
    config = judged("Lever", {"pause": 0.005}, stop={"time": 1.1})
    config |= {"report": {"play": False}, "evaluation": {"final_episodes": 0}}
    trained = cli("train", write(tmp_path, config), "--out", run := tmp_path / "run", cores=1)
    assert "iteration 1, 120 steps" in trained.stdout and "iteration 2" not in trained.stdout
    assert "Every trial has met its stop" in cli("resume", run).stdout


@pytest.mark.parametrize("key", ["is_success", "won", "count", "long"])
def test_a_flag_that_is_the_score_is_a_rate_over_episodes(build, key):
    config = judged("Reach", score=f"info/{key}", evaluation={"every": 1})
    config["training"]["train_batch_size"] = 110
    result = build(config).step()
    assert result.score == result.evaluation["info"][key] == 0.5
    assert result.info["is_success"] == result.info["won"] == 0.5
    assert result.info["long"] == (0.5 if key == "long" else 20 / 22)


@pytest.mark.parametrize("moves_on", ["reset", "step"])
def test_evaluation_sees_the_days_that_one_copy_would(build, moves_on):
    config = judged("Days", {"moves_on": moves_on}, evaluation={"every": 1, "episodes": 10})
    assert build(config, envs_per_runner=8).step().evaluation["return_mean"] == 4.5


def test_a_copy_that_is_rebuilt_goes_on_with_the_next_day(build, save):
    config = judged("Days")
    config["env"]["randomize"] = {"noise": {"uniform": [0, 1]}}
    trainer = build(config)
    assert trainer.step().return_mean == 4.5
    assert evaluate(save(trainer), episodes=12)["returns"] == [*range(10), 0, 1]

    config = judged("Days")
    config["training"]["train_batch_size"] = 7
    (trainer := build(config)).step()
    (resumed := build(config, first_iteration=1)).load_snapshot(trainer.snapshot())
    resumed.step()
    assert [each.total for each in resumed.recent_episodes[-7:]] == [7, 8, 9, 0, 1, 2, 3]


def test_random_arguments_are_refused_where_each_new_copy_must_repeat_a_day(tmp_path):
    env = {"source": case("judged.py:Days"), "args": {"moves_on": "step"}}
    with pytest.raises(ConfigError, match="add a method set_task"):
        check(write(tmp_path, {"env": env | {"randomize": {"noise": {"uniform": [0, 1]}}}}))


def test_a_checkpoint_is_kept_for_the_episodes_that_its_own_weights_played(tmp_path):
    """Only iteration 4's weights are good. An episode takes 3 iterations, so that shows in 6."""
    folder, track, score = TrialDirectory(tmp_path), ScoreTrack(), None
    for iteration in range(1, 13):
        if age := iteration % 3:
            track.add(made_up_result(iteration, score=score, score_age=age), 0)
        else:
            score = 9 if iteration == 6 else 1
            track.add(made_up_result(iteration, score=score, score_span=3), 0)
        if iteration % 2 == 0:
            kept = folder.save(snapshot(iteration, score), 1, scores=track)
    assert (iterations(kept), best_of(kept).iteration) == ([4, 12], 4)


def test_a_checkpoint_is_not_scored_by_the_weights_that_replaced_it():
    track = ScoreTrack()
    for iteration, (score, lr) in enumerate([(1, 0.1), (2, 0.1), (9, 0.2), (8, 0.2)], 1):
        track.add(made_up_result(iteration, score=score, config={"trial": {"lr": lr}}), 0)
    assert [track.rescored(n, Score(-n)).value for n in (1, 2, 3)] == [2, -2, 8]
