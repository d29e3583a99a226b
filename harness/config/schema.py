"""The JSON Schema of the YAML, for editors."""

from typing import Any

from harness.config.settings import Experiment
from harness.config.types import DURATION

_NUMBER = {"type": "string", "pattern": r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$"}
"""Other readers of YAML take 5e-5 or 400_000 for text."""
_ALSO_TAKEN = {
    "number": _NUMBER,
    "integer": _NUMBER,
    "string": {"type": "number"},
    "object": {"type": "null"},
}


def json_schema() -> dict[str, Any]:
    """The JSON Schema of the experiment YAML."""
    schema = Experiment.model_json_schema()
    blocks = schema["$defs"]
    for part in (*blocks.values(), *schema["properties"].values()):
        _accept_other_spellings(part)
    schema["properties"]["extends"] = {
        "type": "string",
        "description": "A file whose settings this one is merged over.",
    }
    schema["properties"]["format"] = {
        "type": "integer",
        "description": "Only in a run's experiment.yaml: the format in which it is stored.",
    }
    blocks["Model"]["properties"]["use_lstm"] = {
        "type": "boolean",
        "description": "RLlib's name for `rnn: lstm`.",
    }
    training = blocks["Training"]["properties"]
    training["lambda"] = training["lambda_"]
    for tracker in blocks["Tracking"]["properties"].values():
        tracker["anyOf"].append({"type": "boolean"})
    for name, key in (
        ("Stop", "time"),
        ("Server", "episode_timeout"),
        ("EnvRunners", "sample_timeout_s"),
    ):
        blocks[name]["properties"][key]["anyOf"].append(
            {"type": "string", "pattern": f"^{DURATION}$"}
        )
    wrappers = blocks["Env"]["properties"]["wrappers"]
    wrappers["items"] = {"anyOf": [wrappers["items"], {"type": "string"}]}
    settings = schema["properties"]
    settings["score"]["anyOf"].append({"type": "string"})
    tags = {key: settings["tags"].pop(key) for key in ("type", "items")}
    settings["tags"]["anyOf"] = [tags, tags["items"], {"type": "null"}]
    # Any file may leave these to the file that it extends.
    for block in (
        schema,
        *(blocks[name] for name in ("Env", "Policy", "Curriculum", "ScoreSetting")),
    ):
        del block["required"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _accept_other_spellings(node: Any) -> None:
    """Pydantic's schema has the types that settings end up with, not all that they take."""
    if not isinstance(node, dict):
        return
    inner = (
        *node.get("anyOf", ()),
        *node.get("prefixItems", ()),
        *node.get("properties", {}).values(),
    )
    for each in (*inner, node.get("items"), node.get("additionalProperties")):
        _accept_other_spellings(each)
    if node.get("type") in _ALSO_TAKEN and not node.keys() & {"enum", "const"}:
        kind = node.pop("type")
        node["anyOf"] = [{"type": kind}, _ALSO_TAKEN[kind]]
