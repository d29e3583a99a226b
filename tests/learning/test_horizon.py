"""`gamma: auto` aims at the return that is reported, and written values are used as written."""

import numpy as np
import pytest

from harness.config import Training
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.learning.horizon import SHORT, Horizon
from harness.runs import checkpoint
from harness.sampling import rollout as c
from tests.backends.support import sample, scrambled, settings, train_until
from tests.support import case


def standard(source, args=None, algorithm="PPO", **training):
    env = {"source": case(f"learning.py:{source}"), "args": args}
    return {"algorithm": algorithm, "env": env, "training": training, "stop": {"iterations": 30}}


def after(lengths, *, terminated, agents=1, reward=1.0):
    """A horizon that has seen those episodes, of which so many were terminated."""
    rows, horizon = sum(lengths) * agents, Horizon()
    columns = {
        c.REWARDS: np.full(rows, reward),
        c.TERMINATED: np.arange(rows) < terminated * agents,
    }
    stats = EpisodeStats(sum(lengths), rows, episodes=list(map(Episode, lengths)))
    horizon.add_batch(c.Rollout(columns, {}), stats)
    return horizon


@pytest.mark.parametrize("agents", [1, 50])
@pytest.mark.parametrize(
    ("lengths", "terminated", "steps"),
    [
        ([25] * 4, 0, 12.5),
        ([100, 100, 20, 20], 2, 60),
        ([3] * 4, 4, 500),
        ([4000], 1, 8000),
        ([1] * 4, 0, 2),
    ],
)
def test_the_horizon_reaches_to_the_time_limit_whatever_the_agents(
    agents, lengths, terminated, steps
):
    discounts = after(lengths, terminated=terminated, agents=agents).discounts(Training(), "PPO")
    assert discounts.policy.gamma == discounts.critic.gamma == pytest.approx(1 - 1 / steps)


@pytest.mark.parametrize(
    ("horizon", "may_be_short"),
    [
        (after([50, 50], terminated=0, agents=8), True),
        (after([50, 50], terminated=2, agents=8), True),
        (after([50, 50], terminated=0), False),
        (after([50, 49], terminated=1, agents=8), False),
        (after([50, 50], terminated=0, agents=8, reward=0), False),
    ],
)
def test_only_many_agents_with_steady_rewards_may_get_a_short_horizon(horizon, may_be_short):
    assert horizon.may_be_short == may_be_short


@pytest.mark.parametrize(
    ("algorithm", "written", "critic", "policy"),
    [
        ("PPO", {"gamma": 0.7, "lambda_": 0.3}, (0.7, 0.3), (0.7, 0.3)),
        ("PPO", {"gamma": 0.99}, (0.99, 0.9), (0.99, 0.9)),
        ("PPO", {"lambda_": 1.0}, (0.98, 1), (SHORT.gamma, 1)),
        ("PPO", {}, (0.98, 0.8), SHORT),
        ("APPO", {"gamma": 0.99}, (0.99, 1), (0.99, 1)),
        ("APPO", {}, (0.98, 0.8), SHORT),
        ("APPO", {"lambda_": 1.0}, (0.98, 1), (SHORT.gamma, 1)),
    ],
)
def test_what_is_written_is_used_as_written(algorithm, written, critic, policy):
    horizon = after([100], terminated=0, agents=8)
    horizon.is_short = True
    np.testing.assert_allclose(horizon.discounts(Training(**written), algorithm), [critic, policy])


@pytest.mark.parametrize(
    ("algorithm", "args"),
    [
        ("PPO", {}),
        ("PPO", {"agents": 8}),
        ("PPO", {"late": 2}),
        ("PPO", {"is_truncated": True}),
        ("PPO", {"shows_choice": False}),
        ("APPO", {}),
    ],
)
def test_more_later_is_preferred_to_less_now(build, algorithm, args):
    config = standard("Delay", args, algorithm, train_batch_size=2048 // args.get("agents", 1))
    best = args.get("late", 10) * args.get("agents", 1)
    train_until(build(config, paths="planned", envs_per_runner=4), 0.95 * best, 30)


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_actions_that_pay_at_once_get_a_short_horizon_that_outlasts_a_resume(
    build, tmp_path, algorithm
):
    config = standard("Drift", None, algorithm, train_batch_size=400, lr=5e-4)
    trainer = build(config, paths="planned", envs_per_runner=4)
    gammas = [trainer.step().value("policies/shared/gamma") for _ in range(8)]
    assert (gammas[0], gammas[-1]) == (0.998, SHORT.gamma)
    checkpoint.write(trainer.snapshot(), tmp_path)
    resumed = build(config, paths="planned", envs_per_runner=4)
    resumed.load_snapshot(checkpoint.read(tmp_path))
    assert resumed.snapshot().metadata["horizons"] == trainer.snapshot().metadata["horizons"]
    np.testing.assert_equal(resumed.snapshot().policies, trainer.snapshot().policies)
    assert resumed.step().value("policies/shared/gamma") == SHORT.gamma


@pytest.mark.parametrize(
    ("lengths", "reward", "batches", "share_done", "steps"),
    [
        ([10, 20], 1, 0, 0, 100),
        ([10, 20], 1, 0, 0.25, 5**0.5 * 100),
        ([10, 20], 1, 120, 0, 5**0.5 * 100),
        ([10, 20], 1, 0, 0.5, 500),
        ([10, 20], 1, 1000, 0.1, 500),
        ([10, 20], 0, 0, 0, 500),
        ([20, 20], 1, 0, 0, 500),
    ],
)
def test_the_horizon_grows_where_episodes_can_be_lost(lengths, reward, batches, share_done, steps):
    horizon = after(lengths, terminated=2, reward=reward)
    horizon.batches = batches
    gamma = horizon.discounts(Training(), "PPO", share_done).critic.gamma
    assert 1 / (1 - gamma) == pytest.approx(steps)


@pytest.mark.parametrize(
    ("moves", "terminated", "expected"),
    [(3, 1, 0.5), (20, 1, 0.75), (2000, 1, 0.99), (20, 0, 0.99)],
)
def test_in_self_play_lambda_reaches_over_a_fifth_of_a_game(moves, terminated, expected):
    horizon = after([moves], terminated=terminated, reward=0)
    game, other = (horizon.discounts(Training(), "PPO", is_game=e).policy for e in (True, False))
    assert (*game, other.lambda_) == pytest.approx((other.gamma, expected, 0.99))
    assert horizon.discounts(Training(lambda_=1), "PPO", is_game=True).policy.lambda_ == 1


def test_in_self_play_a_likely_win_later_is_preferred_to_a_gamble_now(build):
    config = {"preset": "selfplay", "env": {"source": case("games.py:Gamble")}}
    config |= {"model": {"fcnet_hiddens": [32]}, "training": {"train_batch_size": 512}}
    trainer = build(config | {"stop": {"iterations": 60}}, paths="planned", envs_per_runner=16)
    games = []
    for _ in range(60):
        result = trainer.step()
        games += [each for each in trainer.sampled.episodes if each.opponent == "latest"]
    assert 0.5 <= result.value("policies/shared/lambda") < 0.6
    assert np.mean([each.length > 1 for each in games[-300:]]) > 0.85


def test_a_change_of_task_forgets_how_long_episodes_were(build):
    def lengths():
        horizon = trainer.snapshot().metadata["horizons"]["shared"]
        return horizon["shortest"], horizon["longest"]

    config = {"env": {"source": "Pendulum-v1"}, "training": {"train_batch_size": 200}}
    stages = [{"args": {"max_episode_steps": 5}, "until": 0}, {"args": {"max_episode_steps": 20}}]
    trainer = build(config | {"curriculum": {"stages": stages}}, envs_per_runner=1)
    trainer.iterate()
    assert lengths() == (5, 5)
    trainer.curriculum.is_passed = True
    trainer.iterate()
    assert lengths() == (20, 20)
    trainer.load_snapshot(trainer.snapshot().without_episodes())
    assert lengths() == (0, 0)


def test_advantages_are_estimated_again_with_the_newest_critic(build, framework):
    """A step of 1 is worth 5. From values near 0, each estimate looks only one step further."""

    def value_after_an_iteration(**training):
        config = settings("tasks.py:Steady", gamma=0.8, lambda_=0, num_epochs=6, **training)
        config["training"] |= {"minibatch_size": 24, "lr": 0.03, "vf_clip_param": None}
        trainer = build(config)
        trainer.step()
        learner = trainer.learners["shared"]
        return learner.evaluate(learner.load(sample(trainer)))["shared"][c.VALUES].mean()

    assert value_after_an_iteration() == pytest.approx(1, abs=0.3)
    assert 2.5 < value_after_an_iteration(recompute_advantages=True) < 5


def test_the_anchor_is_a_moving_average_that_leaves_the_weights_as_they_are(build, framework):
    trainer = build(settings("learning.py:Bit", anchor_coeff=1, anchor_iterations=4))
    learner, weights = trainer.learners["shared"], []
    for seed in (0, 1):
        weights.append(scrambled(trainer, seed).learners["shared"].get_weights("shared"))
        if not seed:
            rollouts = sample(trainer)
        else:
            anchored = learner.evaluate_anchors(learner.load(rollouts))["shared"]
        learner.move_anchor("shared")
    np.testing.assert_allclose(anchored[c.ANCHOR_LOGP], rollouts["shared"].columns[c.LOGP], 1e-4)
    state = learner.get_state("shared")
    np.testing.assert_equal(state["weights"], weights[1])
    for key, array in state["anchor"].items():
        np.testing.assert_allclose(
            array, 0.75 * weights[0][key] + 0.25 * weights[1][key], atol=1e-6
        )


def test_the_anchor_holds_the_policy_where_the_gain_equals_its_pull(build):
    """With standardised advantages of 1 / sqrt(p q) apart, log(p / q) is that over the weight."""
    config = settings("learning.py:Bit", anchor_coeff=2, anchor_iterations=10**6)
    config["training"] |= {"use_kl_loss": False, "train_batch_size": 500, "minibatch_size": None}
    trainer = build(config)
    share = np.mean([trainer.step().score / 4 for _ in range(40)][20:])
    assert share == pytest.approx(0.766, abs=0.03)
