"""The pool, the choice of opponents and the stored records, from made-up games."""

import json

import numpy as np
import pytest

from harness.config.self_play import SelfPlay
from harness.envs.vector.episode_stats import Episode
from harness.runs import atomic
from harness.selfplay.league import League
from harness.selfplay.opponents import FrozenWeights


def games(opponent, wins=0, draws=0, losses=0):
    """The learner is on the second side."""
    results = [1] * wins + [0] * draws + [-1] * losses
    return [Episode(1, {}, [-each, each], opponent, 1) for each in results]


def add(league, iteration, *played):
    frozen = FrozenWeights({"p": {"w": np.array(iteration)}}, {})
    league.add(iteration, [game for each in played for game in each], lambda: frozen)


def test_opponents_that_take_more_points_are_drawn_more_often():
    league = League(SelfPlay(snapshot_every=1, latest=0.2))
    add(league, 1)
    add(league, 2)
    add(league, 3, games("random", 98), games("1", 74, 0, 24), games("2", 24, 0, 74))
    weights = {"random": 0.01**2, "1": 0.25**2, "2": 0.75**2, "3": 0.5**2}
    expected = {name: 0.8 * 0.9 * each / sum(weights.values()) for name, each in weights.items()}
    expected["random"] += 0.8 * 0.1
    assert league.matchmaking().shares == pytest.approx(expected | {"latest": 0.2})


def test_a_full_pool_drops_the_snapshot_that_is_most_easily_beaten():
    league = League(SelfPlay(snapshot_every=1, pool=2))
    add(league, 1)
    add(league, 2)
    add(league, 3, games("1", 5, 0, 5), games("2", 9, 0, 1))
    assert list(league.pool) == ["1", "3"]


def test_the_report_covers_the_last_iterations_and_leaves_out_games_against_itself():
    league = League(SelfPlay(snapshot_every=2, opponents=["/lab/bots.py:greedy"]))
    add(league, 1, games("random", losses=50), games("latest", 5))
    assert league.report()["common_score"] is None  # It has not met the script yet.
    add(league, 2, games("random", 6, 3, 1))
    add(league, 3, games("bots.py:greedy", 1, 0, 3), games("2", 1, 1))
    report = league.report()
    opponents = report["self_play"]["opponents"]
    assert opponents["random"] == {"games": 10, "win_rate": 0.6, "draw_rate": 0.3, "loss_rate": 0.1}
    assert opponents.keys() == {"random", "bots.py:greedy", "pool", "past_1"}
    assert opponents["past_1"] == opponents["pool"] | {"iteration": 2}
    assert report["common_score"] == pytest.approx(((6 - 51) / 60 + (1 - 3) / 4) / 2)
    assert report["self_play"]["rating_low"] < report["score"] < report["self_play"]["rating_high"]


def test_long_games_against_a_fixed_opponent_count_until_there_are_enough_newer_ones():
    league = League(SelfPlay(snapshot_every=2))
    add(league, 1, games("random", losses=1))
    for iteration in range(2, 9):
        add(league, iteration)
    assert league.report()["common_score"] == -1
    add(league, 9, games("random", 29))
    assert league.report()["common_score"] == pytest.approx(28 / 30)
    add(league, 10, games("random", 1))
    assert league.report()["common_score"] == 1


@pytest.mark.parametrize("gain", [1, 30])
def test_a_long_run_keeps_its_ratings_true_and_its_records_bounded(monkeypatch, gain):
    monkeypatch.setattr("harness.selfplay.league.MAX_RETIRED", 12)
    monkeypatch.setattr("harness.selfplay.league.MAX_SETTLED", 20)
    league, rng = League(SelfPlay(snapshot_every=1, pool=5)), np.random.default_rng(0)
    for iteration in range(1, 101):
        played = []
        for name in ("random", *league.pool):
            lead = gain * (iteration - (0 if name == "random" else int(name)))
            wins = rng.binomial(200, 1 / (1 + 10 ** (-lead / 400)))
            played.append(games(name, wins, 0, 200 - wins))
        add(league, iteration, *played)
    stored = json.loads(atomic.as_json(league.metadata()))
    rated = stored["league"]["ratings"]
    assert len(rated) == 1 + 5 + 12 + 20 and len(stored["league"]["history"]["records"]) < 17 * 6
    assert rated["100"][0] == pytest.approx(100 * gain, rel=0.1, abs=40) and rated["random"] == [
        0,
        0,
    ]

    restored = League(SelfPlay(snapshot_every=1, pool=5))
    restored.load(100, stored["league"], {"p": league.arrays("p")})
    assert restored.report() == league.report()
    assert restored.matchmaking().shares == league.matchmaking().shares
    assert {n: int(each.weights["p"]["w"]) for n, each in restored.pool.items()} == {
        name: int(name) for name in league.pool
    }
