"""The simulation, in the array protocol. Distances are in kilometres."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from harness.envs import ArrayStep, Repeated

TERMINALS, NEIGHBOURS = 3, 31
RANGE = 300.0
NODES_IN_RANGE = 10
"""The area grows with the number of nodes, so that about this many are in range of its middle."""
SLOWEST, FASTEST = 10.0, 16.0
"""Distance flown in a step."""
ENTRY_CHANCE = 0.3
FAR = 16
"""The hop count that is reported for this many hops or more, and for no path."""
FRAME_SIZE = 480
_BACKGROUND, _LINK = (16, 22, 34), (84, 110, 140)
_STATION, _ONLINE, _OFFLINE = (250, 200, 70), (90, 220, 140), (240, 100, 100)
_OPTIONS = np.tile(np.arange(1 + NEIGHBOURS), TERMINALS)


class AirNet:
    def __init__(self, aircraft: int, stations: int, max_steps: int, cooperation: float) -> None:
        self.max_steps, self.cooperation = max_steps, cooperation
        self.seats = [f"bs_{i}" for i in range(stations)] + [f"ac_{i}" for i in range(aircraft)]
        self.nodes = np.arange(len(self.seats))[:, None]
        self.is_station = self.nodes[:, 0] < stations
        self.side = RANGE * float(np.sqrt(np.pi * len(self.seats) / NODES_IN_RANGE))
        self.rng = np.random.default_rng()

        status = {"hops": Box(0, FAR, (1,)), "online": Discrete(2), "station": Discrete(2)}
        own = {"position": Box(0, 1, (2,)), "velocity": Box(-FASTEST, FASTEST, (2,))}
        neighbour = {
            "offset": Box(-RANGE, RANGE, (2,)),
            "spare": Box(0, TERMINALS, (1,)),
            "linked": Discrete(2),
        }
        self.observation_space = Dict(
            own=Dict(own | status), neighbours=Repeated(Dict(neighbour | status), NEIGHBOURS)
        )
        # For each terminal: 0 leaves it free, and k aims it at the kth nearest neighbour.
        self.action_space = MultiDiscrete([1 + NEIGHBOURS] * TERMINALS)

    def reset_arrays(self, seed: int | None = None) -> ArrayStep:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        count, self.steps = len(self.seats), 0
        self.present = np.ones(count, bool)
        self.positions = self.rng.uniform(0, self.side, (count, 2))
        self.positions[self.is_station] = self.side / 4 + self.positions[self.is_station] / 2
        self.velocities = self._random_velocities(self.rng.normal(size=(count, 2)))
        self.velocities[self.is_station] = 0
        self.links = np.zeros((count, count), bool)
        self.hops = hops_from(self.is_station, self.links)
        self._find_neighbours()
        return ArrayStep(observations=self._observe(), action_mask=self._mask())

    def step_arrays(self, actions: np.ndarray) -> ArrayStep:
        self.steps += 1
        actions = actions.reshape(len(self.seats), TERMINALS)
        aimed = (actions > 0) & (actions <= self.counts[:, None])
        targets = self.nearest[self.nodes, np.maximum(actions - 1, 0)]
        self.links = connect(np.where(aimed, targets, -1), self.distances)
        self.hops = hops_from(self.is_station, self.links)

        flying = self.present & ~self.is_station
        online = self.hops >= 0
        share = np.count_nonzero(online & flying) / (np.count_nonzero(flying) or 1)
        own = np.where(self.is_station, share, online)
        rewards = self.present * (self.cooperation * share + (1 - self.cooperation) * own)

        left = self._fly()
        self._find_neighbours()
        return ArrayStep(
            observations=self._observe(),
            acting=self.present.copy(),
            action_mask=self._mask(),
            rewards=rewards,
            terminated=left,
            all_truncated=self.steps >= self.max_steps,
            metrics={"connected": float(share)},
        )

    def render(self) -> np.ndarray:
        """An RGB frame: stations as squares, and aircraft green when they reach one."""
        frame = np.full((FRAME_SIZE, FRAME_SIZE, 3), _BACKGROUND, np.uint8)
        points = self.positions / self.side * (FRAME_SIZE - 1)

        def paint(pixels: np.ndarray, colour: tuple[int, int, int]) -> None:
            x, y = np.clip(np.rint(pixels.reshape(-1, 2)), 0, FRAME_SIZE - 1).astype(np.int64).T
            frame[FRAME_SIZE - 1 - y, x] = colour

        starts, ends = np.nonzero(np.triu(self.links))
        paint(np.linspace(points[starts], points[ends], FRAME_SIZE), _LINK)
        square = np.mgrid[-5:6, -5:6].reshape(2, -1).T
        disc = square[np.hypot(*square.T) <= 3.5]
        flying, online = self.present & ~self.is_station, self.hops >= 0
        paint(points[flying & online, None] + disc, _ONLINE)
        paint(points[flying & ~online, None] + disc, _OFFLINE)
        paint(points[self.is_station, None] + square, _STATION)
        return frame

    def _random_velocities(self, directions: np.ndarray) -> np.ndarray:
        speeds = self.rng.uniform(SLOWEST, FASTEST, (len(directions), 1))
        return speeds * directions / np.linalg.norm(directions, axis=1, keepdims=True)

    def _fly(self) -> np.ndarray:
        """Move the aircraft, let new ones in at the edges, and return those that have left."""
        entering = ~self.present & (self.rng.random(len(self.seats)) < ENTRY_CHANCE)
        self.positions += self.velocities * self.present[:, None]
        left = self.present & ((self.positions < 0) | (self.positions > self.side)).any(axis=1)
        if count := np.count_nonzero(entering):
            starts = self.rng.random((count, 2))
            ends, axes = self.rng.integers(2, size=count), self.rng.integers(2, size=count)
            starts[np.arange(count), axes] = ends
            self.positions[entering] = self.side * starts
            directions = self.rng.uniform(0.2, 0.8, (count, 2)) - starts
            self.velocities[entering] = self._random_velocities(directions)
        self.present = (self.present & ~left) | entering
        self.links[left] = self.links[:, left] = False
        return left

    def _find_neighbours(self) -> None:
        """List each node's neighbours in range, the nearest first."""
        x, y = self.positions.T.astype(np.float32)
        self.distances = np.sqrt(np.square(x - x[:, None]) + np.square(y - y[:, None]))
        in_range = (self.distances <= RANGE) & self.present & self.present[:, None]
        in_range[self.nodes, self.nodes] = False
        nodes, others = in_range.nonzero()
        order = np.lexsort((self.distances[nodes, others], nodes))
        places = np.arange(len(nodes)) - nodes.searchsorted(nodes)
        kept = places < NEIGHBOURS
        self.nearest = np.zeros((len(x), NEIGHBOURS), np.int64)
        self.nearest[nodes[kept], places[kept]] = others[order][kept]
        self.counts = np.bincount(nodes[kept], minlength=len(x))

    def _mask(self) -> np.ndarray:
        """No terminal may aim at the padding of the list of neighbours."""
        return self.counts[:, None] >= _OPTIONS

    def _observe(self) -> dict[str, Any]:
        online = self.hops >= 0
        status: dict[str, np.ndarray] = {
            "hops": np.where(online, np.minimum(self.hops, FAR), FAR)[:, None].astype(np.float32),
            "online": online.astype(np.int64),
            "station": self.is_station.astype(np.int64),
        }
        own = {
            "position": (self.positions / self.side).clip(0, 1).astype(np.float32),
            "velocity": self.velocities.astype(np.float32),
        }
        positions = self.positions.astype(np.float32)
        spare = (TERMINALS - self.links.sum(axis=1))[:, None].astype(np.float32)
        neighbours = {key: values.take(self.nearest, 0) for key, values in status.items()} | {
            "offset": positions.take(self.nearest, 0) - positions[:, None],
            "spare": spare.take(self.nearest, 0),
            "linked": self.links[self.nodes, self.nearest].astype(np.int64),
        }
        return {"own": own | status, "neighbours": (neighbours, self.counts)}


def connect(targets: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """The symmetric matrix of links, from the node that each terminal aims at (-1 for none).

    Two nodes that aim at each other are linked. A terminal that aims at nothing is free, and
    answers a node that aims at its owner, the nearest first.
    """
    count = len(targets)
    aims = np.zeros((count, count), bool)
    owners, terminals = (targets >= 0).nonzero()
    aims[owners, targets[owners, terminals]] = True
    free = TERMINALS - aims.sum(axis=1)

    callers, called = (aims & ~aims.T).nonzero()
    order = np.lexsort((distances[callers, called], called))
    callers, called = callers[order], called[order]
    place_in_queue = np.arange(len(called)) - called.searchsorted(called)
    answered = place_in_queue < free[called]

    links = aims & aims.T
    links[callers[answered], called[answered]] = True
    return links | links.T


def hops_from(sources: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Links on the shortest path from any source to each node, or -1 where there is no path."""
    hops = np.where(sources, 0, -1)
    frontier, depth = sources, 0
    while np.count_nonzero(frontier):
        depth += 1
        frontier = links[frontier].any(axis=0) & (hops < 0)
        hops[frontier] = depth
    return hops
