"""The two sides of a game, and which agents play on each."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from harness.config.self_play import SelfPlay
from harness.envs.adapters import Agent
from harness.envs.layout import EnvLayout
from harness.errors import ConfigError, EnvError

_AS_OPTIONS = "Name each side's agents, as in --side 'red_*' --side 'blue_*'."
_AS_SETTING = 'Name each side\'s agents, as in self_play.sides: ["red_*", "blue_*"].'


class Sides:
    """By default, they are the game's two agents, or else its two policies."""

    def __init__(self, layout: EnvLayout, given: Sequence[Sequence[str]], advice: str) -> None:
        """`given` has each side's globs, if the user named any."""
        self._advice = advice
        named = {",".join(side): _globs(side, layout) for side in given}
        self._patterns = named or self._default(layout)
        self.names = tuple(self._patterns)
        if len(self.names) != 2 or len(given) > 2:
            raise ConfigError(f"A game needs two different sides. {advice}")
        self.agents: dict[str, list[str]] = {name: [] for name in self.names}
        """The agents of each side that are known before play."""
        for agent in _known_agents(layout):
            self.agents[self.side_of(agent)].append(agent)
        for name in (name for name, agents in self.agents.items() if not agents):
            raise ConfigError(f"The side {name} has none of the agents {_listed(layout)}. {advice}")
        self.warnings = [
            f"{glob}, in the side {name}, matches none of the agents {_listed(layout)}."
            for name, globs in named.items()
            for glob in globs
            if not _matching(glob, self.agents[name])
        ]

    @classmethod
    def for_self_play(cls, layout: EnvLayout, settings: SelfPlay | None) -> "Sides":
        given = (settings and settings.sides) or []
        return cls(
            layout, [[each] if isinstance(each, str) else each for each in given], _AS_SETTING
        )

    @classmethod
    def from_options(cls, layout: EnvLayout, options: Sequence[str]) -> "Sides":
        return cls(layout, [[each] for each in options], _AS_OPTIONS)

    def side_of(self, agent: Agent) -> str:
        found = [
            side
            for side, globs in self._patterns.items()
            if any(_matching(each, [str(agent)]) for each in globs)
        ]
        if len(found) != 1:
            where = "both {} and {}" if found else "neither {} nor {}"
            raise EnvError(f"Agent {agent} is on {where.format(*self.names)}. {self._advice}")
        return found[0]

    def index_of(self, agent: Agent) -> int:
        return self.names.index(self.side_of(agent))

    def _default(self, layout: EnvLayout) -> dict[str, Sequence[str]]:
        if len(agents := _known_agents(layout)) == 2:
            return {agent: [agent] for agent in agents}
        if len(agents) < 2:
            raise ConfigError(f"A game needs two sides, and the only agent is {_listed(layout)}.")
        if len(layout.all_policies) != 2:
            raise ConfigError(
                f"It is unclear who plays whom among {_listed(layout)}. {self._advice}"
            )
        return {name: layout.mapping.patterns[name] for name in layout.all_policies}


def _globs(written: Sequence[str], layout: EnvLayout) -> Sequence[str]:
    """Text that matches no agent may be a policy's name, or several globs with commas between."""
    agents, globs = _known_agents(layout), list[str]()
    for text in written:
        parts = [text] if _matching(text, agents) else map(str.strip, text.split(","))
        for part in parts:
            globs += (
                [part] if _matching(part, agents) else layout.mapping.patterns.get(part, [part])
            )
    return globs


def _matching(glob: str, agents: Sequence[str]) -> list[str]:
    return [agent for agent in agents if agent == glob or fnmatchcase(agent, glob)]


def _known_agents(layout: EnvLayout) -> list[str]:
    return sorted(agent for policy in layout.all_policies.values() for agent in policy.agents)


def _listed(layout: EnvLayout) -> str:
    agents = _known_agents(layout)
    return ", ".join(agents if len(agents) <= 8 else [*agents[:4], "...", *agents[-3:]])
