"""Checks each link from the GPU driver to a Ray actor, and stops at the first broken one."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from harness import backends, invocation, usercode
from harness.cluster import local
from harness.config.settings import Framework, installed_framework
from harness.errors import ConfigError
from harness.events import RunListener
from harness.hardware import Gpu, Inventory, verify
from harness.hardware.advice import UNKNOWN, known_fix
from harness.hardware.docker_probe import Engine, EngineError
from harness.hardware.gpu_smoke_runner import (
    COMPILING_SECONDS,
    KERNEL_SECONDS,
    KernelRun,
    run_kernel,
)
from harness.hardware.inventory import Machine, visible_only
from harness.hardware.verify import GpuCheckError
from harness.plan.resources import MIN_OBJECT_STORE, Plan

_CONTAINER_SECONDS = COMPILING_SECONDS + KERNEL_SECONDS + 120
_DOCKER_ERROR_VARIABLE = "HARNESS_DOCKER_REFUSAL"
"""The variable in which scripts/doctor, which has no Python, passes Docker's error to a container
without a GPU, to have it explained."""


@dataclass(frozen=True)
class Link:
    name: str
    status: Literal["ok", "broken", "skipped"]
    detail: str
    fix: str | None = None


class Doctor:
    def __init__(
        self, framework: str | None, *, native: bool = False, machine: Machine | None = None
    ) -> None:
        if framework is not None and framework not in backends.MODULES:
            raise ConfigError(f"--framework must be tensorflow or torch, not {framework}.")
        self._asked, self._native, self._machine = framework, native, machine or Machine()
        self._warnings = verify.machine_warnings(Path("runs"), self._machine)

    def examine(self, listener: RunListener) -> dict[str, Any]:
        links: list[Link] = []

        def add(link: Link) -> None:
            links.append(link)
            listener.on_message(f"{link.status:8}{link.name:11}{link.detail}")

        try:
            for link in self._walk(listener):
                add(link)
        except GpuCheckError as broken:
            add(Link(broken.link, "broken", broken.cause, broken.fix))
        return {
            "ok": all(link.status != "broken" for link in links),
            "platform": "WSL2" if self._machine.is_wsl else "Linux",
            "links": [asdict(link) for link in links],
            "warnings": list(dict.fromkeys(self._warnings)),
        }

    def _walk(self, listener: RunListener) -> Iterator[Link]:
        if refusal := os.environ.get(_DOCKER_ERROR_VARIABLE):
            yield Link("docker", "ok", "the engine starts a container with no GPU")
            cause = f"Docker will not give a container the GPU:{verify.quoted(refusal)}"
            raise GpuCheckError("container", cause, known_fix(refusal, self._machine) or UNKNOWN)
        inventory = verify.take_inventory("required", self._machine)
        names = ", ".join(gpu.name for gpu in inventory.gpus)
        yield Link("driver", "ok", f"{names}; driver {inventory.gpus[0].driver or 'unknown'}")
        framework = self._asked or installed_framework()
        can_train_here = usercode.is_installed(framework)
        if self._machine.is_container or self._native:
            where = "this is a container" if self._machine.is_container else "--native was given"
            yield Link("docker", "skipped", where)
            yield Link("container", "ok" if self._machine.is_container else "skipped", where)
        elif engine := self._engine(can_train_here):
            yield Link("docker", "ok", engine.description)
            self._machine = replace(self._machine, has_rootless_engine=engine.is_rootless)
            if image := engine.our_image(self._asked):
                listener.on_message(
                    f"Testing {image}. A GPU that is newer than it can take minutes."
                )
                yield from self._in_image(engine, image)
                return
            yield self._without_image(engine, can_train_here)
        else:
            for name in ("docker", "container"):
                yield Link(name, "skipped", "there is no Docker engine")
        if not can_train_here:
            fix = invocation.how_to_use(framework, self._machine.is_container)
            raise GpuCheckError("libraries", f"{framework} is not installed here.", fix)
        chosen: Framework = "torch" if framework == "torch" else "tensorflow"
        yield from self._in_framework(inventory, chosen, listener)

    def _engine(self, can_train_here: bool) -> Engine | None:
        try:
            return Engine()
        except EngineError as error:
            if error.is_absent and can_train_here:
                return None
            fix = (
                "Install Docker, and start it: `sudo systemctl start docker`, or if it is "
                "rootless, `systemctl --user start docker`."
            )
            if "Permission denied" in str(error):
                fix = "Run `sudo usermod -aG docker $USER`, and log in again."
            elif self._machine.is_wsl:
                fix = (
                    "Start Docker Desktop, and turn on this distribution's WSL integration. For an "
                    "engine inside WSL2: `sudo service docker start`."
                )
            cause = f"The Docker engine does not answer: {error}"
            raise GpuCheckError("docker", cause, _or_native(fix, can_train_here)) from None

    def _in_image(self, engine: Engine, image: str) -> Iterator[Link]:
        """Run the doctor inside the image, and yield the remaining links from its report."""
        probed = engine.run(image, ["doctor", "--json"], _CONTAINER_SECONDS)
        try:
            inside = json.loads(probed.stdout)
            driver, *rest = [Link(**link) for link in inside["links"]]
        except (ValueError, KeyError, TypeError):
            text = probed.refusal or probed.stderr.strip()[-600:]
            cause = f"{image} did not run with the GPU: {text}"
            raise GpuCheckError(
                "container", cause, known_fix(text, self._machine) or UNKNOWN
            ) from None
        self._warnings += inside["warnings"]
        if driver.status == "broken":
            raise GpuCheckError("container", f"Within {image}: {driver.detail}", driver.fix or "")
        yield Link("container", "ok", f"{image} sees {driver.detail}")
        yield from rest[2:]  # The links after `docker` and `container`.

    def _without_image(self, engine: Engine, can_train_here: bool) -> Link:
        with engine.empty_image() as image:
            refusal = engine.run(image, ["nvidia-smi", "-L"], 30).refusal or ""
        # An empty image has no program to run, so only an error that we recognise means anything.
        if fix := known_fix(refusal, self._machine):
            cause = f"Docker will not give a container the GPU: {refusal}"
            raise GpuCheckError("container", cause, _or_native(fix, can_train_here))
        unbuilt = "Docker takes a request for the GPU, but no image is built to try it in."
        if not can_train_here:
            service = invocation.SERVICES[self._asked or "tensorflow"]
            fix = f"Run `docker compose build {service}`, and try again."
            raise GpuCheckError("container", unbuilt, fix)
        return Link("container", "skipped", unbuilt)

    def _in_framework(
        self, inventory: Inventory, framework: Framework, listener: RunListener
    ) -> Iterator[Link]:
        with local.variables(local.ENVIRONMENT | backends.ENVIRONMENT[framework]):
            try:
                inventory = verify.verify_gpus(
                    inventory, framework, self._machine, listener.on_message
                )
            except GpuCheckError as broken:
                if broken.link == "kernel":
                    yield Link("libraries", "ok", f"{framework} lists the GPU")
                raise
            self._warnings += inventory.gpu_warnings
            labels = ", ".join(gpu.label for gpu in inventory.gpus)
            yield Link("libraries", "ok", f"{framework} lists {labels}")
            yield Link("kernel", "ok", "a forward and a backward pass agree with the CPU's")
            held, run = hold_a_gpu(inventory.gpus, framework)
        labels_by_name = {gpu.uuid or str(gpu.number): gpu.label for gpu in inventory.gpus}
        label = labels_by_name.get(held, "no GPU")
        if not (held in labels_by_name and run.passed and len(run.devices) == 1):
            cause = f"A Ray actor was given {label}, and failed.{verify.quoted(run.output)}"
            raise GpuCheckError("ray", cause, known_fix(run.output, self._machine) or UNKNOWN)
        yield Link("ray", "ok", f"an actor held {label}, and ran the same pass on it")


def _or_native(fix: str, can_train_here: bool) -> str:
    return f"{fix} To check training without Docker, pass --native." if can_train_here else fix


class _GpuActor:
    def run(self, framework: str, kind: str) -> tuple[str, KernelRun]:
        return os.environ.get("CUDA_VISIBLE_DEVICES", ""), run_kernel(framework, kind)


def hold_a_gpu(gpus: Sequence[Gpu], framework: str, kind: str = "gpu") -> tuple[str, KernelRun]:
    """Start a Ray actor with a GPU. Returns which GPU it got, and the smoke test's result."""
    plan = Plan(1, len(gpus), MIN_OBJECT_STORE, 1, {}, (), visible_only(gpus))
    with tempfile.TemporaryDirectory() as logs, local.private_ray(plan, Path(logs)):
        import ray

        actor: Any = ray.remote(num_gpus=1)(_GpuActor).remote()
        try:
            held, run = ray.get(actor.run.remote(framework, kind), timeout=KERNEL_SECONDS + 60)
        except ray.exceptions.RayError as error:
            return "", KernelRun(str(error))
    return held, run
