"""The `baselines` setting: scripts and runs that play the same episodes as the policy."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from harness.config.types import Text, either

Baseline = Annotated[
    Text | dict[Text, Text], either("a script, a run, or a block with a script for each policy")
]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, str | list):
        raise ValueError("must give each one a name, as in baselines: {rule: my_env.py:heuristic}")
    if isinstance(value, dict):
        return {name: each for name, each in value.items() if each is not None}
    return {} if value is None else value


Baselines = Annotated[dict[Text, Baseline], BeforeValidator(_without_nulls)]
