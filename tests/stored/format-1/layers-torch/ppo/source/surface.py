"""The public interface as a flat table of facts, which a later release may only add to."""

import dataclasses
import inspect

import typer

import harness
from harness import client, envs
from harness.envs import airnet


def surface():
    return dict([*_python(), *_flags(), *_settings(), *_routes()])


def _python():
    from harness.inference import run_policy
    from harness.inference.policy import Policy

    found = {f"harness.{name}": getattr(harness, name) for name in harness.__all__}
    found |= {f"harness.envs.{name}": getattr(envs, name) for name in envs.__all__}
    found |= {f"harness.envs.airnet.{name}": getattr(airnet, name) for name in airnet.__all__}
    found |= {
        f"harness.client.{name}": value
        for name, value in vars(client).items()
        if not name.startswith("_") and getattr(value, "__module__", "") == client.__name__
    }
    found |= {"load_policy()": Policy, "run_policy.Policy": run_policy.Policy}
    for name, value in found.items():
        if not inspect.isclass(value):
            yield from _signature(name, value)
            continue
        yield f"python {name}", "class"
        for base in value.__mro__[1:]:
            yield f"python {name} is a {base.__name__}", True
        for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
            yield f"python {name}.{field.name}", "field"
        for method, function in inspect.getmembers(value, inspect.isfunction):
            is_ours = function.__module__.startswith("harness")
            is_built_by_users = method == "__init__" and value is not Policy
            if is_ours and (
                not method.startswith("_") or method == "__call__" or is_built_by_users
            ):
                yield from _signature(f"{name}.{method}", function)


def _signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"python {name} requires", [p.name for p in parameters if p.default is p.empty]
    for position, each in enumerate(parameters):
        place = each.kind.name if each.kind is each.KEYWORD_ONLY else f"{each.kind.name} {position}"
        is_plain = isinstance(each.default, int | float | str | tuple | None)
        yield f"python {name}({each.name})", f"{place} = {each.default!r}" if is_plain else place


def _flags():
    from harness.cli.app import app

    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        yield f"command {name} requires", [each.name for each in command.params if each.required]
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            shape = {"default": repr(each.default), "many": each.multiple or each.nargs == -1}
            if each in arguments:
                yield f"command {name} argument {arguments.index(each)}", shape
            else:
                for flag in each.opts + each.secondary_opts:
                    yield f"command {name} {flag}", shape | {"is_flag": each.is_flag}


def _settings():
    schema = harness.schema()
    for name in schema["$defs"]:
        yield f"schema $defs {name}", True
    yield from _fields("setting ", schema, schema["$defs"])


def _routes():
    from harness.serving.app import application

    api = application(None).openapi()
    schemas = api["components"]["schemas"]
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            route = f"route {method.upper()} {path}"
            yield route, True
            bodies = {"request": operation.get("requestBody", {})} | operation["responses"]
            for part, body in bodies.items():
                schema = body.get("content", {}).get("application/json", {}).get("schema", {})
                yield from _fields(f"{route} {part} ", schema, schemas)


def _fields(prefix, schema, definitions):
    """Each key with its default, and each type and choice that it takes."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for option in schema.get("anyOf", []):
        yield from _fields(prefix, option, definitions)
    for choice in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{prefix}takes {choice}", True
    if "type" in schema:
        yield f"{prefix}takes {schema['type']}", True
    if isinstance(others := schema.get("additionalProperties"), dict):
        yield from _fields(f"{prefix}*.", others, definitions)
    for key, child in schema.get("properties", {}).items():
        default = child.get("default", "required" if key in schema.get("required", ()) else None)
        # A section's default lists its keys, which have their own entries.
        yield f"{prefix}{key}", {} if isinstance(default, dict) else default
        yield from _fields(f"{prefix}{key}.", child, definitions)
