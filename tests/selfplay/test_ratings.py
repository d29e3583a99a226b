"""Ratings against values worked out by hand, and their intervals against simulated games."""

import math
from itertools import combinations

import numpy as np
import pytest

from harness.selfplay.ratings import Record, find_cycles, fit_ratings, points_table, rate_interval


def record(wins=0, draws=0, losses=0):
    return Record.of([(1, -1)] * wins + [(0, 0)] * draws + [(-1, 1)] * losses)


def test_a_record_counts_results_and_margins_and_ignores_rounding():
    found = Record.of([(3, -3), (0.1 + 0.2, 0.3), (0, 1), (5, 4)])
    assert found == (2, 1, 1, 7, 1, 6) and found.swapped() == (1, 1, 2, 1, 7, 6)
    assert Record.total([found, record(1)]) == (3, 1, 1, 9, 1, 6)


def test_two_players_are_rated_by_their_odds_with_one_more_draw():
    rating = fit_ratings({("a", "random"): record(70, 19, 10)}, "random")
    assert rating["random"] == (0, 0)
    assert rating["a"].value == pytest.approx(400 * math.log10(80 / 20), abs=0.1)


def test_an_unbeaten_player_has_a_finite_rating_and_an_unlinked_one_has_none():
    rating = fit_ratings({("random", "a"): record(losses=50), ("b", "c"): record(1)}, "random")
    assert rating.keys() == {"random", "a"}
    assert rating["a"].value == pytest.approx(400 * math.log10(101), abs=0.1)
    assert 100 < rating["a"].error < 400
    assert fit_ratings({("b", "c"): record(1)}, "random") == {}


def test_many_small_wins_do_not_outweigh_a_few_large_losses():
    records = {("bluffer", "random"): Record.of([(1, -1)] * 80 + [(-10, 10)] * 20)}
    assert fit_ratings(records, "random")["bluffer"].value < 0
    assert points_table(records, ["bluffer", "random"]) == [[None, 0.44], [0.56, None]]


@pytest.mark.parametrize("drawn", [0.0, 0.8])
def test_the_intervals_hold_the_true_ratings_95_times_in_100(drawn):
    rng, true, hits = np.random.default_rng(0), {"random": 0, "a": 50, "b": 120, "c": 90}, []
    for _ in range(300):
        records = {}
        for pair in combinations(true, 2):
            points = 1 / (1 + 10 ** ((true[pair[1]] - true[pair[0]]) / 400))
            draws = drawn * 2 * min(points, 1 - points)
            shares = [points - draws / 2, draws, 1 - points - draws / 2]
            records[pair] = record(*rng.multinomial(100, shares))
        low, high = fit_ratings(records, "random")["b"].interval
        hits.append(low < true["b"] < high)
    assert 0.92 < np.mean(hits) < 0.985


def test_a_cycle_needs_three_clear_leads():
    records = {("a", "b"): record(30, 0, 5), ("b", "c"): record(20), ("a", "c"): record(2, 9, 30)}
    assert find_cycles(records) == [("a", "b", "c")]
    assert find_cycles(records | {("b", "c"): record(12, 0, 8)}) == []
    assert find_cycles(records | {("a", "c"): record(30)}) == []


def test_wilsons_interval_has_a_width_when_every_game_is_won():
    assert rate_interval(20, 20) == pytest.approx([20 / (20 + 1.96**2), 1], abs=1e-4)
