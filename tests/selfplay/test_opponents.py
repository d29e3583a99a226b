"""Self-play in a trainer: who plays which side, and which rows are learned from."""

from collections import Counter

import numpy as np
import pytest

from harness import ConfigError, check
from harness.runs import checkpoint
from harness.selfplay.opponents import Matchmaking
from tests.backends.support import LSTM, scrambled
from tests.games import TEAMS, always, game, script
from tests.support import warned, write

TWO_POLICIES = {"policies": {"blue": {"agents": "blue_*"}, "red": {"agents": "red_*"}}}


def with_snapshot_of(trainer, action):
    """Its pool holds one snapshot, which always takes that action."""
    trainer.league.add(10, [], always(trainer, action)._frozen_weights)
    return trainer


def sampled(trainer, steps=400):
    return trainer.runners.local_worker.sample(steps, trainer.policy_weights())


@pytest.mark.parametrize("source", ["Higher", "HigherArrays"])
@pytest.mark.parametrize("policies", [{}, TWO_POLICIES], ids=["shared", "one each"])
def test_only_the_current_weights_rows_are_kept_and_results_are_from_their_side(
    build, source, policies
):
    config = game(source, args={"team": 2, "rounds": 2}, sides=TEAMS, opponents=[script("two")])
    trainer = always(with_snapshot_of(build(config | policies, envs_per_runner=4), 0), 1)
    sample = sampled(trainer, 800)
    episodes = sample.episode_stats.episodes
    met = Counter(each.opponent for each in episodes)
    assert met.keys() == {"latest", "10", "random", "games.py:two"} and 160 < met["latest"] < 240
    assert 160 < sum(each.learners_side for each in episodes) < 240
    expected = {"latest": (0, 0), "10": (4, -4), "games.py:two": (-4, 4)}
    for each in (each for each in episodes if each.opponent != "random"):
        assert each.returns_from_learners_side == expected[each.opponent]

    rollouts = sample.rollouts.values()
    assert {int(a) for each in rollouts for a in each.columns["actions"].ravel()} == {1}
    assert sum(map(len, rollouts)) == 4 * (len(episodes) + met["latest"])
    paid = sum(each.columns["rewards"].sum() for each in rollouts)
    assert paid == sum(each.returns_from_learners_side[0] for each in episodes)


def test_a_snapshot_acts_as_it_did_with_its_own_normaliser_and_memory(build):
    config = game(args={"rounds": 3}, model=LSTM, latest=0.0)
    config["env"]["normalize"] = True
    trainer = build(config)
    trainer.step()
    trainer.league.add(10, [], scrambled(trainer)._frozen_weights)
    frozen, worker = trainer.league.pool["10"], trainer.runners.local_worker
    stats = trainer._observation_stats["shared"]
    trainer._observation_stats["shared"] = type(stats)(10**6, stats.mean + 30, stats.squares)
    calls, borrow = [], worker._opponent_pool.borrow

    def watched(policy, weights):
        network, actor = borrow(policy, weights)
        act = type(actor).act.__get__(actor)
        actor.act = lambda *given: calls.append((*given[:2], act(*given))) or calls[-1][-1]
        return network, actor

    worker._opponent_pool.borrow = watched
    trainer.league.matchmaking = lambda: Matchmaking({"10": 1.0}, {"10": lambda: frozen})
    sampled(scrambled(trainer, seed=1), 30)

    worker.models["shared"].set_weights(frozen.weights["shared"])
    reference = worker.models["shared"].make_actor(np.random.default_rng())
    for rows, state, output in calls:
        assert abs(rows[:, 2]).max() < 5  # The noise, which the current statistics would clip.
        again = reference.act(rows, state, False, {})
        np.testing.assert_allclose(again.logits, output.logits, atol=1e-5)
    first, second = calls[:2]
    assert not first[1][0].any()
    np.testing.assert_array_equal(second[1][0], first[2].state[0])


def test_each_snapshot_is_fetched_once_and_few_networks_play_a_large_pool(build):
    trainer = build(game(args={"rounds": 3}, snapshot_every=1, latest=0.0), envs_per_runner=16)
    frozen, fetched = trainer._frozen_weights(), Counter()
    pool = {str(n): lambda n=n: fetched.update([n]) or frozen for n in range(1, 21)}
    shares = dict.fromkeys(pool, 0.025) | {"1": 0.525}
    trainer.league.matchmaking = lambda: Matchmaking(shares, pool)
    met = Counter(
        e.opponent for _ in range(2) for e in sampled(trainer, 4800).episode_stats.episodes
    )
    assert set(fetched.values()) == {1} and len(fetched) > 15
    assert met["1"] / met.total() == pytest.approx(0.525, abs=0.1)
    assert len(trainer.runners.local_worker._opponent_pool._idle["shared"]) <= 2


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_sides_with_unlike_spaces_both_learn_and_the_rating_rises(build, algorithm):
    trainer = build(game("Unlike", algorithm, snapshot_every=3) | TWO_POLICIES, envs_per_runner=8)
    results = [trainer.step().row() for _ in range(24)]
    assert results[-1]["self_play"]["rating_low"] > max(50, results[0]["score"])
    actions = {name: each.columns["actions"] for name, each in sampled(trainer).rollouts.items()}
    assert np.mean(actions["blue"] == 2) > 0.7 and np.mean(actions["red"] == 3) > 0.7


def test_turns_and_masks_hold_for_every_opponent(build):
    config = game(snapshot_every=1) | {"env": {"source": "pettingzoo.classic.tictactoe_v3"}}
    trainer = build(config, envs_per_runner=4)
    for _ in range(3):
        trainer.step()
    episodes = sampled(trainer, 1000).episode_stats.episodes
    assert len({each.opponent for each in episodes}) >= 4
    # An illegal move pays -1 and 0.
    assert {tuple(sorted(each.side_returns)) for each in episodes} == {(-1, 1), (0, 0)}


def test_a_central_critic_learns_beside_opponents(build):
    config = game(args={"rounds": 2}, model={"critic": "central"}, snapshot_every=1)
    trainer = build(config, envs_per_runner=4)
    assert [trainer.step().row() for _ in range(3)][-1]["self_play"]["opponents"]["pool"]["games"]


def test_the_pool_and_the_ratings_come_back_from_a_checkpoint(build, tmp_path):
    config = game(snapshot_every=2, pool=2)
    config["env"]["normalize"] = True
    trainer, restored = build(config), build(config, seed=1, first_iteration=7)
    last = [trainer.step().row() for _ in range(7)][-1]
    checkpoint.write(trainer.snapshot(), tmp_path)
    restored.load_snapshot(stored := checkpoint.read(tmp_path))
    assert stored.score == last["score"] == restored.league.report()["score"]
    np.testing.assert_equal(restored.snapshot().policies, trainer.snapshot().policies)
    assert restored.step().row()["self_play"]["pool_size"] == 2
    restored.load_snapshot(stored.without_episodes())
    assert restored.league.report()["score"] is None and len(restored.league.pool) == 2


@pytest.mark.ray
def test_remote_runners_play_the_pool_from_one_copy_of_each_snapshot(build):
    trainer = build(game(algorithm="APPO", snapshot_every=2), env_runners=2, envs_per_runner=4)
    references = []
    for _ in range(7):
        result = trainer.step().row()
        references += [each.reference for each in trainer.runners._snapshots.values()]
    assert result["self_play"]["opponents"]["pool"]["games"] > 10 and result["live_runners"] == 2
    assert len(set(references)) == 3 < len(references)


def test_a_zero_sum_game_without_self_play_says_that_its_return_shows_nothing(build):
    assert warned(build(game()).step().row(), "add up to 0")
    fixed = {"policies": {"a": {"agents": "blue_0"}, "b": {"agents": "red_0", "fixed": "random"}}}
    for config in (game(args={"pays_both": True}), game(pool=1), game() | fixed):
        assert not warned(build(config).step().row(), "add up to 0")


def test_self_play_on_a_game_that_is_not_zero_sum_says_so(build):
    assert warned(build(game(args={"pays_both": True}, pool=1)).step().row(), "not zero-sum")
    assert not warned(build(game(pool=1)).step().row(), "not zero-sum")


def test_a_side_may_name_a_policy_or_have_commas_and_a_stray_glob_is_pointed_out(tmp_path):
    config = {"env": {"source": script("Higher"), "args": {"team": 2}}} | TWO_POLICIES
    described = check(
        write(tmp_path, config | {"self_play": {"sides": ["blue", "red_0, red_1,x*"]}})
    )
    (note,) = described["notes"]
    assert note.startswith("x*, in the side red_0, red_1,x*, matches none of the agents")


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"env": {"source": "CartPole-v1"}}, "the only agent is agent"),
        ({"env": {"source": script("Higher"), "args": {"team": 2}}}, "self_play.sides"),
        ({"self_play": {"sides": ["blue_0", "green"]}}, "red_0 is on neither blue_0 nor green"),
        ({"self_play": {"sides": ["*", "red_0"]}}, "red_0 is on both"),
        ({"self_play": {"sides": ["*", "green"]}}, "The side green has none of the agents"),
        ({"self_play": {"opponents": [script("seven")]}}, "gave 7 for agent"),
        ({"self_play": {"opponents": script("twoo")}}, "Did you mean two?"),
        ({"self_play": {"opponents": ["runs/old"]}}, "not random or file.py:function"),
        ({"self_play": {"opponents": ["a/b.py:f", "c/b.py:f"]}}, "two of one name"),
        (
            {
                "env": {"source": "pettingzoo.classic.tictactoe_v3"},
                "self_play": {"opponents": script("one")},
            },
            "games.py:one gave 1 for agent player_2, which its action_mask forbids",
        ),
        ({"self_play": {"latest": 1}, "stop": {"score": 9}}, "is never met"),
        ({"sampler": "rllib"}, "self_play needs the columnar sampler"),
        ({"evaluation": {"every": 2}}, "The rating takes its place"),
        ({"preset": "mappo"}, "both sides' rewards"),
        ({"curriculum": {"stages": [{}]}}, "two stages"),
        ({"policies": {"a": {"agents": "b*"}, "b": {"agents": "r*", "fixed": "random"}}}, "List"),
    ],
)
def test_what_self_play_cannot_do_is_refused_before_training(tmp_path, changes, error):
    config = {"env": {"source": script("Higher")}, "self_play": True} | changes
    with pytest.raises(ConfigError, match=error):
        check(write(tmp_path, config))


@pytest.mark.parametrize(("written", "is_on"), [("", True), ("null", False), ("false", False)])
def test_the_preset_turns_self_play_on_unless_the_file_turns_it_off(tmp_path, written, is_on):
    text = f"preset: selfplay\nenv: {{source: '{script('Higher')}'}}\n"
    described = check(write(tmp_path, text + f"self_play: {written}" * bool(written)))
    assert bool(described["self_play"]) == is_on and described["notes"] == []
