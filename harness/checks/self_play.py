"""Checks self-play's sides and scripts before training starts."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from harness import usercode
from harness.config import Experiment
from harness.config.metrics import is_rating
from harness.config.self_play import RANDOM
from harness.envs.layout import EnvLayout
from harness.envs.schedule import make_envs
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.scripted_policy import Script
from harness.errors import ConfigError
from harness.seeding import seeded_globally
from harness.selfplay.sides import Sides

STEPS = 30


def check(experiment: Experiment, layout: EnvLayout, *, is_stored: bool) -> list[str]:
    """Let each script play every agent for a few steps. Returns warnings."""
    if not (settings := experiment.self_play):
        return []
    notes = Sides.for_self_play(layout, settings).warnings
    for name, reference in settings.fixed_opponents.items():
        if name != RANDOM:
            script = Script.load(reference, f"self_play.opponents: {name}")
            with usercode.user_code_errors(f"self_play.opponents: {name} raised an exception."):
                _play(experiment, layout, script)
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
            "later games move it. Remove score to have both allowed for."
        )
    return notes


def describe(experiment: Experiment, layout: EnvLayout) -> dict[str, Any] | None:
    if not (settings := experiment.self_play):
        return None
    sides, opponents = Sides.for_self_play(layout, settings).names, settings.fixed_opponents
    return settings.model_dump() | {"sides": list(sides), "opponents": list(opponents)}


@seeded_globally(0)
def _play(experiment: Experiment, layout: EnvLayout, script: Script) -> None:
    scripted = replace(layout.without_critics(), policies={}, fixed=layout.policies)
    scripts = dict.fromkeys(layout.policies, script)
    env = MultiAgentVectorEnv(make_envs(experiment, [0]), scripted, experiment, scripts=scripts)
    with closing(env):
        env.reset(0, 0)
        for _ in range(STEPS):
            env.poll()
            if env.step([0], {}):
                env.reset(0)
