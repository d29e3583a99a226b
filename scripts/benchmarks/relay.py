"""An airborne relay network, written as users write simulators, and a scripted baseline for it.

Aircraft ("ac_N", a new id for each flight) cross an area with a few base stations ("bs_N"). Every
node has two steerable terminals and accepts a limited number of incoming links. An action is, for
each terminal, 0 to leave it as it is, or k to aim it at the kth neighbour. A newly aimed terminal
carries nothing for `setup` steps, and a link drops when its ends move out of range. Every agent's
reward is the share of aircraft with a path to a station (`local` mixes in the aircraft's own
connection), less `switch_cost` for each terminal that it re-aims. The constraint: info["switches"],
re-aimings per agent and step, must average at most BUDGET.

With the default arguments, over the 50 episodes of seeds 0 to 49 (`python relay.py`):
    heuristic: return 983.3 ± 34.1, connected 0.702, switches 0.116
    random:    return  80.0 ± 11.2, connected 0.057, switches 1.145
`flights` may name a CSV file of make_flights()'s rows. By default they come from a fixed seed.
"""

import math
import sys

import numpy as np
from gymnasium import spaces

from harness.envs import Repeated

BUDGET = 0.15
TERMINALS, NEIGHBOURS, RANGE, FAR = 2, 8, 1.0, 6
PORTS = {"ac": 2, "bs": 2}


def make_flights(count=500, seed=0):
    """Rows of entry point (in a unit square), heading, speed (ranges a step) and turn rate."""
    rng = np.random.default_rng(seed)
    side, along = rng.integers(4, size=count), rng.uniform(0.1, 0.9, count)
    x, y = np.choose(side, [0, along, 1, along]), np.choose(side, [along, 0, along, 1])
    heading = side * np.pi / 2 + rng.uniform(-0.6, 0.6, count)
    return np.column_stack(
        [x, y, heading, rng.uniform(0.03, 0.07, count), rng.normal(0, 0.005, count)]
    )


class Relay:
    observation_space = spaces.Dict(
        {
            # is a station, hops / FAR, and for each terminal: aimed, up
            "own": spaces.Box(0, 1, (2 + 2 * TERMINALS,)),
            # distance, range rate, hops / FAR, is a station, has a free port, aims at me,
            # and for each terminal: aimed at it
            "neighbours": Repeated(spaces.Box(-1, 1, (6 + TERMINALS,)), max_len=NEIGHBOURS),
        }
    )
    action_space = spaces.MultiDiscrete([NEIGHBOURS + 1] * TERMINALS)

    def __init__(
        self, aircraft=12, setup=3, max_steps=100, local=0.0, switch_cost=0.0, flights=None
    ):
        self.aircraft, self.setup, self.max_steps = aircraft, setup, max_steps
        self.local, self.switch_cost = local, switch_cost
        self.flights = np.loadtxt(flights, delimiter=",") if flights else make_flights()
        self.side = 0.75 * math.sqrt(aircraft)  # the density does not depend on the size
        self.rng = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.nodes, self.t, self.flown = {}, 0, 0
        for n in range(max(1, self.aircraft // 6)):
            x, y = self.rng.uniform(0.2, 0.8, 2) * self.side
            self.add(f"bs_{n}", x, y, 0.0, 0.0, 0.0)
        for _ in range(self.aircraft):
            self.take_off(self.rng.uniform(0, 0.8) * self.side)
        return self.observe()

    def add(self, name, x, y, heading, speed, turn):
        self.nodes[name] = {
            "x": float(x),
            "y": float(y),
            "heading": heading,
            "speed": speed,
            "turn": turn,
            "aim": [None] * TERMINALS,
            "wait": [0] * TERMINALS,
            "heard": set(),
        }

    def take_off(self, flown=0.0):
        x, y, heading, speed, turn = self.flights[self.rng.integers(len(self.flights))].tolist()
        x, y = x * self.side + flown * math.cos(heading), y * self.side + flown * math.sin(heading)
        self.add(
            f"ac_{self.flown}",
            min(max(x, 0), self.side),
            min(max(y, 0), self.side),
            heading,
            speed,
            turn,
        )
        self.flown += 1

    def drop(self, name, terminal):
        target, self.nodes[name]["aim"][terminal] = self.nodes[name]["aim"][terminal], None
        if target in self.nodes:
            self.nodes[target]["heard"].discard(name)

    def step(self, actions):
        nodes, switches = self.nodes, dict.fromkeys(actions, 0)
        for name, action in actions.items():
            node, listed = nodes[name], self.listed[name]
            for terminal, choice in enumerate(action):
                if not 0 < choice <= len(listed) or listed[choice - 1] in node["aim"]:
                    continue
                target = listed[choice - 1]
                switches[name] += 1
                self.drop(name, terminal)
                if len(nodes[target]["heard"]) < PORTS[target[:2]]:  # a full node refuses
                    node["aim"][terminal], node["wait"][terminal] = target, self.setup + 1
                    nodes[target]["heard"].add(name)
        for node in nodes.values():
            node["x"] += node["speed"] * math.cos(node["heading"])
            node["y"] += node["speed"] * math.sin(node["heading"])
            node["heading"] += node["turn"]
        gone = [
            name
            for name, n in nodes.items()
            if not (0 <= n["x"] <= self.side and 0 <= n["y"] <= self.side)
        ]
        for name in gone:
            for terminal in range(TERMINALS):
                self.drop(name, terminal)
            del nodes[name]
        for name, node in nodes.items():
            for terminal, target in enumerate(node["aim"]):
                node["wait"][terminal] = max(node["wait"][terminal] - 1, 0)
                if target and (target not in nodes or distance(node, nodes[target]) > RANGE):
                    self.drop(name, terminal)
        for _ in gone:
            self.take_off()
        self.t += 1
        observations, infos = self.observe()
        share = sum(self.hops[name] < FAR for name in nodes if name[:2] == "ac") / self.aircraft
        rewards = {}
        for name, count in switches.items():
            own = float(self.hops[name] < FAR) if name in nodes and name[:2] == "ac" else share
            rewards[name] = (1 - self.local) * share + self.local * own - self.switch_cost * count
        infos["bs_0"].update(connected=share, switches=sum(switches.values()) / len(switches))
        terminated = dict.fromkeys(gone, True) | {"__all__": False}
        return observations, rewards, terminated, {"__all__": self.t >= self.max_steps}, infos

    def observe(self):
        nodes = self.nodes
        links = {name: [] for name in nodes}
        for name, node in nodes.items():
            for target, wait in zip(node["aim"], node["wait"]):
                if target and not wait:
                    links[name].append(target)
                    links[target].append(name)
        queue = [name for name in nodes if name[:2] == "bs"]
        self.hops = hops = dict.fromkeys(nodes, FAR) | dict.fromkeys(queue, 0)
        for name in queue:
            for other in links[name]:
                if hops[name] + 1 < hops[other]:
                    hops[other] = hops[name] + 1
                    queue.append(other)
        speeds = {
            k: (n["speed"] * math.cos(n["heading"]), n["speed"] * math.sin(n["heading"]))
            for k, n in nodes.items()
        }
        observations, infos, self.listed = {}, {}, {}
        for name, node in nodes.items():
            near = sorted(
                (d, k) for k, n in nodes.items() if k != name and (d := distance(node, n)) <= RANGE
            )[:NEIGHBOURS]
            self.listed[name], items = [k for _, k in near], []
            for d, k in near:
                other = nodes[k]
                rate = (
                    (other["x"] - node["x"]) * (speeds[k][0] - speeds[name][0])
                    + (other["y"] - node["y"]) * (speeds[k][1] - speeds[name][1])
                ) / max(d, 1e-6)
                items.append(
                    np.array(
                        [
                            d,
                            rate / 0.14,
                            hops[k] / FAR,
                            k[:2] == "bs",
                            len(other["heard"]) < PORTS[k[:2]],
                            k in node["heard"],
                            *(target == k for target in node["aim"]),
                        ],
                        np.float32,
                    )
                )
            state = [
                x
                for target, wait in zip(node["aim"], node["wait"])
                for x in (bool(target), bool(target) and not wait)
            ]
            observations[name] = {
                "own": np.array([name[:2] == "bs", hops[name] / FAR, *state], np.float32),
                "neighbours": items,
            }
            infos[name] = {
                "action_mask": np.tile(np.arange(NEIGHBOURS + 1) <= len(near), TERMINALS)
            }
        return observations, infos


def distance(a, b):
    return math.hypot(a["x"] - b["x"], a["y"] - b["y"])


def heuristic(observation):
    """Never break a link. Aim idle terminals at new neighbours: fewest hops, then longest life."""
    own, action = observation["own"], [0] * TERMINALS
    options = []
    for k, (d, rate, hops, _, port, aims_at_me, *aimed) in enumerate(observation["neighbours"], 1):
        life = (RANGE - d) / max(rate * 0.14, 0.01)
        if port and not aims_at_me and not any(aimed) and life > 6:
            # A connected node looks for one that is cut off, which looks for a short path.
            options.append((-hops if own[1] < 1 else hops, -life, k))
    options.sort(reverse=True)
    for terminal in range(TERMINALS):
        if not own[2 + 2 * terminal] and options:
            action[terminal] = options.pop()[2]
    return np.array(action)


def play(act, episodes=50, seed=0, **args):
    """Each episode's return, connected share and switching rate, with act(observations, infos)."""
    env, rows = Relay(**args), []
    for n in range(episodes):
        (observations, infos), total, stats = env.reset(seed=seed + n), 0.0, []
        for _ in range(env.max_steps):
            observations, rewards, _, _, infos = env.step(act(observations, infos))
            total += sum(rewards.values())
            stats.append((infos["bs_0"]["connected"], infos["bs_0"]["switches"]))
        rows.append((total, *np.mean(stats, axis=0)))
    return np.array(rows)


if __name__ == "__main__":  # python relay.py [AIRCRAFT]
    rng = np.random.default_rng(0)
    players = {
        "heuristic": heuristic,
        "random": lambda o: rng.integers(len(o["neighbours"]) + 1, size=TERMINALS),
    }
    for label, choose in players.items():
        rows = play(
            lambda obs, _, choose=choose: {k: choose(o) for k, o in obs.items()},
            aircraft=int([*sys.argv, 12][1]),
        )
        error = 2 * rows[:, 0].std(ddof=1) / math.sqrt(len(rows))
        print(
            f"{label}: return {rows[:, 0].mean():.1f} ± {error:.1f}, "
            f"connected {rows[:, 1].mean():.3f}, switches {rows[:, 2].mean():.3f}"
        )
