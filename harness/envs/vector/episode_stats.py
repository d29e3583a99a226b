"""Statistics since the last report: finished episodes, step counts, and numbers from infos."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from harness.envs.vector.info_sums import InfoSums


@dataclass
class Episode:
    length: int = 0
    returns: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """For each policy, the sum of its agents' rewards."""
    side_returns: list[float] = field(default_factory=lambda: [0.0, 0.0])
    opponent: str | None = None
    learners_side: int = 0
    """These three are set in self-play."""
    infos: InfoSums | None = None
    """Its own, in an evaluation. In training they are added up by iteration."""

    @property
    def returns_from_learners_side(self) -> tuple[float, float]:
        return self.side_returns[self.learners_side], self.side_returns[1 - self.learners_side]

    @property
    def total(self) -> float:
        return sum(self.returns.values())

    def score(self, policies: Iterable[str]) -> float:
        """Those policies' part of the return."""
        return sum(self.returns.get(name, 0.0) for name in policies)


@dataclass
class EpisodeStats:
    env_steps: int = 0
    agent_steps: int = 0
    env_seconds: float = 0.0
    uncredited_rewards: int = 0
    """How many rewards no action was credited with: they came later than any before, or went to an
    agent that never acted. They count in the return."""
    agents_outside_team: int = 0
    """How many agents joined a team that seemed fixed. Its central critic does not see them."""
    masks_seen: set[str] = field(default_factory=set)
    """The policies for which the environment gave an action mask."""
    info_masks: set[tuple[bool, bool]] = field(default_factory=set)
    """Of policies that get masks in infos, the kinds of rows: whether at an episode's first step,
    and whether with a mask."""
    outdated_episodes: int = 0
    """How many ended that had begun in an earlier stage of the curriculum, and are not listed."""
    episodes: list[Episode] = field(default_factory=list)
    longest: int = 0
    """The most steps that any episode has had, whether or not it has ended."""
    infos: InfoSums = field(default_factory=InfoSums)
    infos_by_episode: bool = False
    """Whether each episode keeps its own, and `infos` stays empty."""

    def new_episode(self) -> Episode:
        return Episode(infos=InfoSums(self.infos.named) if self.infos_by_episode else None)

    def add_episode(self, episode: Episode, *, is_outdated: bool) -> None:
        if is_outdated:
            self.outdated_episodes += 1
        else:
            self.episodes.append(episode)

    def mark_outdated(self) -> None:
        """Forget the returns and infos so far, which are from an earlier stage."""
        self.outdated_episodes += len(self.episodes)
        self.episodes, self.infos = [], InfoSums(self.infos.named)

    def add(self, other: "EpisodeStats") -> None:
        self.env_steps += other.env_steps
        self.agent_steps += other.agent_steps
        self.env_seconds += other.env_seconds
        self.uncredited_rewards += other.uncredited_rewards
        self.agents_outside_team += other.agents_outside_team
        self.outdated_episodes += other.outdated_episodes
        self.masks_seen |= other.masks_seen
        self.info_masks |= other.info_masks
        self.episodes += other.episodes
        self.longest = max(self.longest, other.longest)
        self.infos.merge(other.infos)

    def drain(self) -> "EpisodeStats":
        """Return the statistics so far, and reset them."""
        drained = EpisodeStats(**vars(self))
        vars(self).update(vars(EpisodeStats(infos_by_episode=self.infos_by_episode)))
        self.infos.named = drained.infos.named
        return drained
