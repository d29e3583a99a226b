"""The JSON Schema of the YAML, for editors."""

from typing import Any

from harness.config.settings import Experiment


def json_schema() -> dict[str, Any]:
    schema = Experiment.model_json_schema()
    schema["properties"]["extends"] = {
        "type": "string",
        "description": "A file whose settings this one is merged over.",
    }
    training = schema["$defs"]["Training"]["properties"]
    training["lambda"] = training["lambda_"]
    for tracker in schema["$defs"]["Tracking"]["properties"].values():
        tracker["anyOf"].append({"type": "boolean"})
    # Any file may leave these to the file that it extends.
    for block in (schema, schema["$defs"]["Env"], schema["$defs"]["Policy"]):
        del block["required"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
