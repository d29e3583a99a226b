"""The radio rules: which links form, and how far each node is from a base station."""

import numpy as np

TERMINALS = 3


def connect(targets: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """The symmetric matrix of links, from the node that each terminal aims at (-1 for none).

    Two nodes that aim at each other are linked. A terminal that aims at nothing is free, and
    answers a node that aims at its owner, the nearest first.
    """
    count = len(targets)
    aims = np.zeros((count, count), bool)
    owners, terminals = np.nonzero(targets >= 0)
    aims[owners, targets[owners, terminals]] = True
    free = TERMINALS - aims.sum(axis=1)

    callers, called = np.nonzero(aims & ~aims.T)
    order = np.lexsort((distances[callers, called], called))
    callers, called = callers[order], called[order]
    place_in_queue = np.arange(len(called)) - np.searchsorted(called, called)
    answered = place_in_queue < free[called]

    links = aims & aims.T
    links[callers[answered], called[answered]] = True
    return links | links.T


def hops_from(sources: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Links on the shortest path from any source to each node, or -1 where there is no path."""
    hops = np.where(sources, 0, -1)
    frontier, depth = sources, 0
    while frontier.any():
        depth += 1
        frontier = links[frontier].any(axis=0) & (hops < 0)
        hops[frontier] = depth
    return hops
