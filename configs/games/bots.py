"""Scripted players for PettingZoo's board games. An observation's first plane is the mover's."""

from functools import cache

import numpy as np

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def perfect_tictactoe(observation, rng):
    """Any of the moves that are best by minimax."""
    planes = observation["observation"].reshape(9, 2)
    own, other = (frozenset(np.flatnonzero(plane).tolist()) for plane in planes.T)
    values = {cell: -_value(other, own | {cell}) for cell in set(range(9)) - own - other}
    return rng.choice(sorted(cell for cell in values if values[cell] == max(values.values())))


@cache
def _value(own, other):
    """For the player who is to move."""
    if any(other.issuperset(line) for line in LINES):
        return -1
    return max((-_value(other, own | {c}) for c in set(range(9)) - own - other), default=0)


def win_or_block(observation, rng):
    """Connect Four: complete a line, or else stop the other's, or else play at random."""
    board, columns = observation["observation"], np.flatnonzero(observation["action_mask"])
    lowest_free = len(board) - 1 - board.any(axis=2).sum(axis=0)
    for plane in (board[..., 0], board[..., 1]):
        if urgent := [c for c in columns if _makes_four(plane, lowest_free[c], c)]:
            return rng.choice(urgent)
    return rng.choice(columns)


def _makes_four(plane, row, column):
    def run(down, right):
        r, c, count = row + down, column + right, 0
        while 0 <= r < plane.shape[0] and 0 <= c < plane.shape[1] and plane[r, c]:
            r, c, count = r + down, c + right, count + 1
        return count

    return any(run(d, r) + run(-d, -r) >= 3 for d, r in ((0, 1), (1, 0), (1, 1), (1, -1)))
