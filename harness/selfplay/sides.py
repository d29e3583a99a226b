"""The two sides of a game, which agents play on each, and the checks of self-play's settings."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from harness.config import Experiment
from harness.config.metrics import is_rating
from harness.config.self_play import SelfPlay
from harness.envs.adapters import Agent
from harness.envs.layout import EnvLayout
from harness.errors import ConfigError, EnvError
from harness.wording import listed

_AS_OPTIONS = "Name each side's agents, as in --side 'red_*' --side 'blue_*'."
_AS_SETTING = 'Name each side\'s agents, as in self_play.sides: ["red_*", "blue_*"].'


class Sides:
    """By default, they are the game's two agents, or else its two policies."""

    def __init__(
        self, layout: EnvLayout, settings: SelfPlay | None, options: Sequence[str] = ()
    ) -> None:
        """The `--side` options, if there are any, take the place of the settings."""
        given: Sequence[str | list[str]] = options or (settings and settings.sides) or []
        self._advice = _AS_SETTING if settings and not options else _AS_OPTIONS
        known = sorted(agent for each in layout.all_policies.values() for agent in each.agents)
        shown, written = listed(known, 8), ([e] if isinstance(e, str) else e for e in given)
        self._patterns = {",".join(side): _globs(side, known, layout) for side in written}
        if not given and len(known) < 2:
            raise ConfigError(f"A game needs two sides, and the only agent is {shown}.")
        if not given and len(known) == 2:
            self._patterns = {agent: [agent] for agent in known}
        elif not given and len(layout.all_policies) == 2:
            self._patterns = {name: layout.mapping.patterns[name] for name in layout.all_policies}
        self.names = tuple(self._patterns)
        if len(self.names) != 2 or len(given) > 2:
            raise ConfigError(f"A game needs two different sides among {shown}. {self._advice}")
        self.agents = {name: [a for a in known if self.side_of(a) == name] for name in self.names}
        """The agents of each side that are known before play."""
        for name in (name for name, agents in self.agents.items() if not agents):
            raise ConfigError(f"The side {name} has none of the agents {shown}. {self._advice}")
        self.warnings = [
            f"{glob}, in the side {name}, matches none of the agents {shown}."
            for name, globs in self._patterns.items()
            for glob in globs
            if given and not _matching(glob, self.agents[name])
        ]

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


def check_self_play(experiment: Experiment, layout: EnvLayout, *, is_stored: bool) -> list[str]:
    """Returns warnings. The fixed opponents are tried out with the baselines."""
    if not (settings := experiment.self_play):
        return []
    notes = Sides(layout, settings).warnings
    if settings.latest == 1:
        notes.append("With self_play.latest: 1 no other opponent is met, so there is no rating.")
    if experiment.stop.return_ is not None:
        score = experiment.score_metric or "the rating"
        notes.append(f"stop.return adds up both sides' rewards. stop.score is {score}.")
        if not is_stored:
            raise ConfigError(f"{notes[-1]} Write that instead.")
    if experiment.score and is_rating(experiment.score.metric):
        notes.append(
            f"score is {experiment.score.metric}, but a rating holds only within one trial, and "
            "later games move it. Without score, checkpoints and trials are compared by games."
        )
    return notes


def describe_self_play(experiment: Experiment, layout: EnvLayout) -> dict[str, Any] | None:
    if not (settings := experiment.self_play):
        return None
    sides, opponents = Sides(layout, settings).names, settings.fixed_opponents
    return settings.model_dump() | {"sides": list(sides), "opponents": list(opponents)}


def _globs(written: Sequence[str], agents: Sequence[str], layout: EnvLayout) -> Sequence[str]:
    """Text that matches no agent may be a policy's name, or several globs with commas between."""
    globs, patterns = list[str](), layout.mapping.patterns
    for text in written:
        for part in [text] if _matching(text, agents) else map(str.strip, text.split(",")):
            globs += [part] if _matching(part, agents) else patterns.get(part, [part])
    return globs


def _matching(glob: str, agents: Sequence[str]) -> list[str]:
    return [agent for agent in agents if agent == glob or fnmatchcase(agent, glob)]
