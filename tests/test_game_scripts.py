"""The scripts in configs/games, which the self-play results are measured against."""

import runpy

import numpy as np
import pytest
from pettingzoo.classic import connect_four_v3, tictactoe_v3

from tests.support import ROOT

BOTS = runpy.run_path(str(ROOT / "configs/games/bots.py"))


def choices(game, script, moves):
    env, rng = game.raw_env(), np.random.default_rng(0)
    env.reset()
    for move in moves:
        env.step(move)
    return {int(BOTS[script](env.observe(env.agent_selection), rng)) for _ in range(100)}


@pytest.mark.parametrize(
    ("moves", "expected"),
    [
        ([], set(range(7))),
        ([0, 6, 0, 6, 0], {0}),  # It blocks a column,
        ([0, 6, 0, 6, 0, 6], {0}),  # wins rather than block,
        ([0, 0, 1, 1, 3], {2}),  # blocks a gap in a row,
        ([0, 1, 1, 2, 3, 2, 2, 3, 6, 3], {3}),  # and completes a diagonal.
    ],
)
def test_win_or_block(moves, expected):
    assert choices(connect_four_v3, "win_or_block", moves) == expected


@pytest.mark.parametrize(
    ("moves", "expected"),
    [([], set(range(9))), ([0], {4}), ([4], {0, 2, 6, 8}), ([0, 4, 8], {1, 3, 5, 7})],
)
def test_the_perfect_player_varies_among_the_moves_that_hold_the_draw(moves, expected):
    assert choices(tictactoe_v3, "perfect_tictactoe", moves) == expected
