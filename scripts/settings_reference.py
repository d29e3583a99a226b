"""Prints docs/settings.md from the classes that read the YAML."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from harness.config import presets
from harness.config.messages import sections
from harness.config.types import Section
from harness.config.validation import ONLY_FOR
from harness.plan import presets as fitting

HEADER = """# Settings

Every key of the experiment YAML. [Experiments](experiments.md) covers files and overrides.
The defaults are those of `preset: standard`. [The other presets](learning.md) change some of them.
One with a † is [fitted to the environment](learning.md#what-standard-sets) unless you write it.
This page is generated: `python scripts/settings_reference.py > docs/settings.md`.
"""
APPO = presets.training_for(presets.DEFAULT, "APPO")
FITTED = {"env.normalize", *(f"training.{key}" for key in fitting.FITTED)}


def rows(prefix: str, section: type[Section]) -> Iterator[str]:
    for name, field in section.model_fields.items():
        if not field.description:
            continue
        if field.default_factory or "Default:" in field.description:
            default = ""
        else:
            default = "required" if field.is_required() else shown(field.default)
        if default and prefix == "training." and name in APPO:
            default += f"; APPO {shown(APPO[name])}"
        if prefix + name in FITTED:
            default += " †"
        meaning = " ".join(field.description.split())
        if get_origin(field.annotation) is Literal:
            meaning += f" One of {', '.join(map(shown, get_args(field.annotation)))}."
        if prefix == "training." and name in ONLY_FOR:
            meaning += f" {ONLY_FOR[name]} only."
        yield f"| `{prefix}{field.alias or name}` | {default} | {meaning} |"


def shown(value: Any) -> str:
    if isinstance(value, Section):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def page() -> str:
    tables: dict[str, list[str]] = {}
    for path, section in sections():
        if path[:2] != ("policies", "*") or len(path) == 2:
            title = f"`{path[0]}`" if path else "Top level"
            tables.setdefault(title, []).extend(rows("".join(f"{part}." for part in path), section))
    head = "| Key | Default | Meaning |\n|---|---|---|"
    return HEADER + "".join(
        f"\n## {title}\n\n{head}\n" + "\n".join(lines) + "\n" for title, lines in tables.items()
    )


if __name__ == "__main__":
    print(page(), end="")
