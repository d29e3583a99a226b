"""How the user started harness, so that a message suggests commands that work there."""

import importlib.util
import os
import shlex
import sys

SERVICES = {"tensorflow": "train", "torch": "train-torch"}
"""The Compose service that trains on the GPU, for each framework. The CPU service adds `-cpu`."""


def command() -> str:
    """What to type for `harness`. Compose and scripts/harness set the variable."""
    return os.environ.get("HARNESS_COMMAND") or "harness"


def is_compose() -> bool:
    return command().startswith("docker compose ")


def in_service(service: str) -> str:
    """The command that repeats this process's command in another Compose service."""
    is_ours = is_compose() and os.path.basename(sys.argv[0]) == "harness"
    arguments = sys.argv[1:] if is_ours else []
    variables = {name: value for name in ("CONFIG", "RESUME") if (value := os.environ.get(name))}
    run_by_up = (["train"], ["train", variables.get("CONFIG")], ["resume", variables.get("RESUME")])
    if arguments and arguments not in run_by_up:
        return f"docker compose run --rm {service} {shlex.join(arguments)}"
    settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([*settings, "docker compose up", service])


def choose(in_compose: str, natively: str, is_container: bool = False) -> str:
    """The instruction for Compose or the native one. In a container of unknown origin, both."""
    if is_compose():
        return in_compose
    if is_container and command() == "harness":
        return f"{in_compose} In an image of your own: {natively}"
    return natively


def pip_install(package: str) -> str:
    """The command that installs into this environment. One that uv made has no pip."""
    python, package = shlex.quote(sys.executable), shlex.quote(package)
    if importlib.util.find_spec("pip"):
        return f"{python} -m pip install {package}"
    return f"uv pip install --python {python} {package}"


def how_to_install(package: str) -> str:
    return choose(
        f"Add {package} to user/requirements.txt, which the next `up` or `run` installs.",
        f"Run `{pip_install(package)}`.",
    )


def how_to_use(framework: str, is_container: bool = False) -> str:
    """How to get the framework that is not installed here."""
    service = SERVICES[framework] + ("-cpu" if command().endswith("-cpu") else "")
    natively = f"Run `FRAMEWORK={framework} scripts/harness` in a checkout"
    if command() == "harness":
        natively += f", or install harness with its `{framework}` extra in a new environment"
    return choose(f"Run `{in_service(service)}` on the host.", f"{natively}.", is_container)
