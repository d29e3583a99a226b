"""Each symptom is found in a trial that really has the fault, and none in a healthy one."""

import pytest

import harness
from harness.diagnosis import LearningDoctor
from harness.runs.result import Result
from tests.backends.support import train_until
from tests.support import case, write
from tests.training.test_runs import NO_PLAY, summary


def config(source, args=None, env=None, preset="standard", **training):
    return {
        "preset": preset,
        "env": {"source": case(source) if ":" in source else source, "args": args} | (env or {}),
        "model": {"fcnet_hiddens": [16]},
        "training": {"train_batch_size": 100, "num_minibatches": 2, "num_epochs": 4} | training,
    }


def diagnoses(trainer, iterations):
    """What the doctor says after each iteration."""
    doctor, spec = LearningDoctor(), trainer.spec
    for iteration in range(1, iterations + 1):
        doctor.add(trainer.step().model_copy(update={"progress": iteration / iterations}))
        yield doctor.diagnose(spec.experiment, spec.layout)


BIT = "learning.py:Bit"
FAULTS = {
    "value_loss_capped": (
        config("Pendulum-v1", preset="rllib"),
        "training.vf_clip_param: null",
    ),
    "critic_explains_nothing": (
        config("teamwork.py:Weather"),  # The reward is in the state, which its critic lacks.
        "model.critic",
    ),
    "entropy_collapsed": (
        config("learning.py:Alternate", lr=3.0, entropy_coeff=0, target_kl=None),
        "training.entropy_coeff",
    ),
    "updates_clipped": (
        config(
            "Pendulum-v1", lr=0.1, anneal_lr=False, num_epochs=20, clip_param=0.05, target_kl=None
        ),
        "Lower training.lr",
    ),
    "updates_too_small": (config(BIT, lr=1e-7), "Raise training.lr"),
    "score_falls": (config("learning.py:Tiring", lr=0.01), "fallen from"),
    "score_as_random": (config("tasks.py:Recall"), "model.rnn"),
    "narrow_inputs": (config(BIT, {"bound": 1e4}, {"normalize": False}), "env.normalize: true"),
    "no_reward": (config(BIT, {"pay": 0}), "no reward in 9,600 steps"),
    "greedy_below_training": (
        config("learning.py:Alternate", lr=0.02) | {"evaluation": {"every": 8, "explore": False}},
        "evaluation.explore: auto",
    ),
}


@pytest.mark.parametrize("symptom", FAULTS)
def test_a_real_fault_is_named_with_the_setting_to_change(build, symptom):
    settings, fix = FAULTS[symptom]
    copies = 1 if symptom == "score_falls" else 5  # That environment tires with its own steps.
    *_, last = diagnoses(build(settings, paths="planned", envs_per_runner=copies), 24)
    assert fix in last.get(symptom, ""), last


@pytest.mark.parametrize(("best", "expected"), [(48, []), (480, ["score_falls"])])
def test_a_rating_may_fall_a_little_on_the_way_to_an_equilibrium(build, best, expected):
    trainer = build(config("games.py:Higher", preset="selfplay"))
    played, doctor = trainer.step(), LearningDoctor()
    for rating in [best] * 10 + [0.4 * best] * 10:
        values = {"score": rating, "score_sem": 4, "self_play": {"rating": rating}, "policies": {}}
        doctor.add(played.model_copy(update=values))
    assert list(doctor.diagnose(trainer.spec.experiment, trainer.spec.layout)) == expected


def run_to_its_stop(build, settings):
    """The doctor's last words, and the last result."""
    trainer, doctor = build(settings, paths="planned", envs_per_runner=4), LearningDoctor()
    experiment, progress = trainer.spec.experiment, 0
    while progress < 1:
        result = trainer.step()
        progress = experiment.stop.share_done(result.iterations, result.env_steps, 0)
        doctor.add(result.model_copy(update={"progress": progress}))
    return doctor.diagnose(experiment, trainer.spec.layout), result


def until(iterations, settings):
    return settings | {"stop": {"iterations": iterations}}


# Each has the fault, the advice, and the settings of a user who follows it.
CAUSES = {
    "horizon_too_short": (
        until(24, config("learning.py:Delay", {"length": 30}, gamma=0.8, train_batch_size=600)),
        "Write training.gamma: auto",
        {"training": {"train_batch_size": 600, "gamma": "auto"}},
    ),
    "plateau": (
        until(40, config("learning.py:Glimpse", lr=0.03, train_batch_size=400)),
        "model.rnn",
        {"model": {"rnn": "gru", "lstm_cell_size": 8, "fcnet_hiddens": [16]}},
    ),
    "no_reward": (
        until(24, config("learning.py:Lock", lr=0.01, train_batch_size=400)),
        "easier at first, through env.args",
        {"env": {"source": case("learning.py:Lock"), "args": {"code": 4}}},
    ),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_alone_is_named_and_following_the_advice_cures_it(build, cause):
    settings, advice, followed = CAUSES[cause]
    said, before = run_to_its_stop(build, settings)
    assert list(said) == [cause] and advice in said[cause], said
    said, after = run_to_its_stop(build, settings | followed)
    assert not said and after.score > before.score + 1


def test_a_gamma_of_0_is_a_horizon_too_short(build):
    settings = config("learning.py:Delay", {"length": 5}, gamma=0, train_batch_size=400, lr=0.01)
    assert list(run_to_its_stop(build, until(24, settings))[0]) == ["horizon_too_short"]


def test_a_trained_policy_that_always_earns_the_same_has_not_missed_the_reward(build):
    trainer, doctor = build(config("learning.py:Lock"), paths="planned"), LearningDoctor()
    doctor.forget_scores()
    for _ in range(24):
        doctor.add(trainer.step())
    assert doctor.diagnose(trainer.spec.experiment, trainer.spec.layout) == {}


def test_a_level_score_is_a_plateau_only_below_the_users_goal(build):
    settings = config(BIT, lr=0.03)
    assert run_to_its_stop(build, until(30, settings))[0] == {}
    said, _ = run_to_its_stop(build, settings | {"stop": {"iterations": 30, "return": 5}})
    assert "short of the stop's 5" in said["plateau"]


@pytest.mark.parametrize(("mode", "expected"), [("max", ["reward_misleads"]), ("min", [])])
def test_the_doctor_reads_the_users_score(build, mode, expected):
    score = {"score": {"metric": "info/wrong", "mode": mode}}
    said, _ = run_to_its_stop(build, until(24, config("learning.py:Misled", lr=0.01)) | score)
    assert list(said) == expected


def test_a_slow_simulator_with_few_updates_is_told_a_batch_that_learns_more(build):
    def said_and_score(batch, seconds_of_a_step):
        settings = config(BIT, train_batch_size=batch) | {"stop": {"env_steps": 4096}}
        trainer = build(settings, paths="planned", envs_per_runner=4)
        first, *_, last = (trainer.step() for _ in range(4096 // batch))
        first.seconds.update(environment=batch * seconds_of_a_step, learning=0.01)
        doctor = LearningDoctor()
        doctor.add(first)
        return doctor.diagnose(trainer.spec.experiment, trainer.spec.layout), last.score

    said, before = said_and_score(2048, 0.015)
    assert "about 2 updates" in said["too_few_updates"]
    assert "train_batch_size: 256" in said["too_few_updates"]
    said, after = said_and_score(256, 0.015)
    assert not said and after > before + 0.5
    assert not said_and_score(2048, 1e-4)[0]


@pytest.mark.parametrize(
    "settings",
    [
        config(BIT, {"length": 3}, lr=0.01),
        config(BIT, lr=0.01),
        config(BIT, {"bound": 1e4, "pay": 1e4, "length": 3}) | {"algorithm": "APPO"},
        config("CartPole-v1", train_batch_size=500)
        | {"evaluation": {"every": 12, "episodes": 4, "explore": False}},
        config("learning.py:Alternate", lr=0.02) | {"evaluation": {"every": 8}},
    ],
)
def test_a_healthy_trial_never_gets_a_word(build, settings):
    assert list(diagnoses(build(settings, paths="planned", envs_per_runner=5), 24)) == [{}] * 24


def test_evaluate_says_when_acting_greedily_hides_a_good_policy(build, save):
    trainer = build(config("learning.py:Alternate", lr=0.02))
    train_until(trainer, 3)
    run = save(trainer)
    sampled, greedy = (
        harness.evaluate(run, episodes=20, overrides=each)
        for each in ([], ["evaluation.explore=false"])
    )
    assert sampled["return_mean"] > 2.5 and not sampled["warnings"]
    assert greedy["return_mean"] == 0 and "Add --explore" in greedy["warnings"][0]


def test_a_policy_that_format_1_had_trained_is_not_taken_for_an_untrained_one(build):
    trainer, doctor = build(config(BIT, lr=0.02)), LearningDoctor()
    result = train_until(trainer, 3.9)
    del result["score_sem"], result["policies"]["shared"]["approx_kl"]
    doctor.add(Result.of(result))
    for _ in range(24):
        doctor.add(Result.of(trainer.step().row() | {"progress": 0.9}))
    assert doctor.diagnose(trainer.spec.experiment, trainer.spec.layout) == {}


@pytest.mark.ray
def test_a_diagnosis_is_in_the_terminal_the_summary_and_the_report_and_outlasts_a_resume(
    cli, tmp_path
):
    path = write(tmp_path, config(BIT, {"pay": 0}) | {"stop": {"iterations": 6}} | NO_PLAY)
    run = tmp_path / "run"
    printed = cli("train", path, "--out", run).stdout
    assert "Learning: trial_000: Policy shared: it has had no reward in 2,000 steps" in printed
    assert "Learning: Policy shared: it has had no reward in 2,400 steps" in printed
    cli("resume", run, "--set", "stop.iterations=7")
    (trial,) = summary(run)["trials"]
    assert "no reward in 2,800 steps" in trial["diagnosis"]["no_reward"]
    assert "no reward in 2,800 steps" in (run / "report.html").read_text()
