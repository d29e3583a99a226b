"""What a trial's samples and updates show that its user must be warned of."""

from collections.abc import Iterator, Mapping, Sequence

from harness.envs.vector.episode_stats import Episode
from harness.envs.vector.info_sums import without_a_mean
from harness.learning.learner import Learner
from harness.plan.trial import TrialSpec
from harness.runners.worker import RolloutResult
from harness.sampling.rollout import REWARDS, Rollout

_EPISODES_TO_JUDGE = 20
_RETURNS = ("score", "default_score", "return_mean")


class Notices:
    """A warning stays once it has been given."""

    def __init__(self, spec: TrialSpec) -> None:
        self._spec, self._given = spec, dict[str, str]()
        self._awaits_mask = spec.experiment.env.is_external and spec.experiment.env.requires_mask
        """No check before training can see whether clients send one."""
        self._fast_path_failures: set[str] = set()
        self._zero_sum_episodes = 0

    def after(self, sample: RolloutResult, updated: Mapping[str, Learner]) -> list[str]:
        """The warnings that hold after an iteration."""
        self._given |= dict(self._new(sample, updated))
        found = list(self._given.values())
        self._awaits_mask &= not sample.episode_stats.masks_seen
        if self._awaits_mask:
            key = self._spec.layout.mask_key
            found.append(f"env.action_mask asks for masks, but no client has sent any {key}.")
        if self._is_zero_sum(sample.episode_stats.episodes, sample.rollouts):
            found.append(
                "The agents' rewards add up to 0 in every episode, so the return cannot show "
                "progress, nor pick the best checkpoint. Set preset: selfplay, or compare "
                "checkpoints with `harness tournament`."
            )
        return found

    def _new(
        self, sample: RolloutResult, updated: Mapping[str, Learner]
    ) -> Iterator[tuple[str, str]]:
        """Each warning with its subject. A later one on the same subject replaces it."""
        stats = sample.episode_stats
        if names := ", ".join(name for name, each in updated.items() if each.network.has_dropout):
            yield (
                "dropout",
                f"The dropout in the model of policy {names} is switched off. It would change the "
                "probabilities of actions between sampling and learning, which PPO's ratio "
                "compares.",
            )
        failures = filter(None, (each.failure for each in updated.values()))
        self._fast_path_failures |= {*failures, *sample.fast_path_failures}
        if causes := "; ".join(sorted(self._fast_path_failures)):
            yield (
                "paths",
                f"A fast path gave way to the plain one, which learns the same: {causes}.",
            )
        if stats.agents_outside_team:
            yield (
                "team",
                "Agents joined a team that seemed fixed, and the central critic does not see them. "
                "In a new run, write env.global_state: mean.",
            )
        for text in without_a_mean(stats.infos.means()):
            yield "not finite", text
        if sample.cuts_episodes and self._spec.plan.finish_episodes_every:
            yield (
                "rounds",
                "PBT's rounds cut episodes short, as its trials take turns in a process. Raise "
                "search.every, lower resources.envs_per_runner, or use a smaller population.",
            )

    def _is_zero_sum(self, episodes: Sequence[Episode], rollouts: Mapping[str, Rollout]) -> bool:
        """Whether the score is a return that is always 0, as some learners lose what others win."""
        experiment, policies = self._spec.experiment, self._spec.layout.policies
        rewards = [each.columns[REWARDS] for each in rollouts.values()]
        largest = max((float(abs(each).max(initial=0)) for each in rewards), default=0.0)
        is_zero = all(abs(each.total) <= 1e-6 * largest for each in episodes)
        self._zero_sum_episodes = self._zero_sum_episodes + len(episodes) if is_zero else 0
        metric = (experiment.score_metric or "score").removeprefix("evaluation/")
        return (
            self._zero_sum_episodes >= _EPISODES_TO_JUDGE
            and metric in _RETURNS
            and not experiment.self_play
            and all(block.learns for block in experiment.blocks.values())
            and sum(len(each.agents) for each in policies.values()) > 1
            and any((each > 0).any() for each in rewards)
            and any((each < 0).any() for each in rewards)
        )
