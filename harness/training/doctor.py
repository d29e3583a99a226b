"""Walks the chain from the driver to a Ray actor, and stops at the first broken link."""

import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from harness import backends, usercode
from harness.config.settings import Framework, installed_framework
from harness.errors import ConfigError
from harness.hardware import Inventory, verify
from harness.hardware.advice import fix_for, known_fix
from harness.hardware.engine import Engine, EngineError
from harness.hardware.inventory import Machine
from harness.hardware.verify import BrokenLink
from harness.plan import SMALLEST_STORE, Plan
from harness.training import cluster
from harness.training.observer import Observer

LINKS = ("driver", "docker", "container", "libraries", "kernel", "ray")
_CONTAINER_SECONDS = 2 * verify.KERNEL_SECONDS + 120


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

    def examine(self, observer: Observer) -> dict[str, Any]:
        links: list[Link] = []

        def add(link: Link) -> None:
            links.append(link)
            observer.said(f"{link.status:8}{link.name:11}{link.detail}")

        try:
            for link in self._walk():
                add(link)
        except BrokenLink as broken:
            add(Link(broken.link, "broken", broken.cause, broken.fix))
        return {
            "ok": all(link.status != "broken" for link in links),
            "platform": "WSL2" if self._machine.is_wsl else "Linux",
            "links": [asdict(link) for link in links],
            "warnings": list(dict.fromkeys(self._warnings)),
        }

    def _walk(self) -> Iterator[Link]:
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
            if image := engine.our_image(self._asked):
                yield from self._through(engine, image)
                return
            yield self._without_image(engine, can_train_here)
        else:
            yield from (Link(name, "skipped", "there is no Docker engine") for name in LINKS[1:3])
        if not can_train_here:
            fix = f"Install harness with its `{framework}` extra."
            raise self._broken("libraries", f"{framework} is not installed here.", fix)
        yield from self._in_framework(inventory, "torch" if framework == "torch" else "tensorflow")

    def _engine(self, can_train_here: bool) -> Engine | None:
        try:
            return Engine()
        except EngineError as error:
            if error.is_absent and can_train_here:
                return None
            fix = "Install Docker, and start it: `sudo systemctl start docker`."
            if "Permission denied" in str(error):
                fix = "Run `sudo usermod -aG docker $USER`, and log in again."
            elif self._machine.is_wsl:
                fix = "Start Docker Desktop, and turn on this distribution's WSL integration."
            cause = f"The Docker engine does not answer: {error}"
            raise self._broken("docker", cause, fix + _NATIVE * can_train_here) from None

    def _through(self, engine: Engine, image: str) -> Iterator[Link]:
        """The rest of the chain, as the doctor within the image finds it."""
        probed = engine.run(image, ["doctor", "--json"], _CONTAINER_SECONDS)
        try:
            inside = json.loads(probed.stdout)
            driver, _, _, *rest = [Link(**link) for link in inside["links"]] + [None] * 2
        except (ValueError, KeyError, TypeError):
            text = probed.refusal or probed.stderr.strip()[-600:]
            fix = known_fix(text, self._machine) or "Run `docker compose build`, and try again."
            raise self._broken(
                "container", f"{image} did not run with the GPU: {text}", fix
            ) from None
        assert driver
        self._warnings += inside["warnings"]
        if driver.status == "broken":
            raise self._broken("container", f"Within {image}: {driver.detail}", driver.fix or "")
        yield Link("container", "ok", f"{image} sees {driver.detail}")
        yield from filter(None, rest)

    def _without_image(self, engine: Engine, can_train_here: bool) -> Link:
        with engine.empty_image() as image:
            refusal = engine.run(image, ["nvidia-smi", "-L"], 30).refusal or ""
        # An empty image has no program to run, so only a refusal that we know tells anything.
        if fix := known_fix(refusal, self._machine):
            cause = f"Docker will not give a container the GPU: {refusal}"
            raise self._broken("container", cause, fix + _NATIVE * can_train_here)
        unbuilt = "Docker takes a request for the GPU, but no image is built to try it in."
        if not can_train_here:
            raise self._broken("container", unbuilt, "Run `docker compose build`, and try again.")
        return Link("container", "skipped", unbuilt)

    def _in_framework(self, inventory: Inventory, framework: Framework) -> Iterator[Link]:
        with cluster.variables(cluster.ENVIRONMENT | backends.ENVIRONMENT[framework]):
            try:
                run = verify.prove(inventory.gpus, framework, self._machine)
            except BrokenLink as broken:
                if broken.link == "kernel":
                    yield Link("libraries", "ok", f"{framework} lists the card")
                raise
            self._warnings += verify.kernel_warnings(inventory.gpus, framework, run)
            yield Link("libraries", "ok", f"{framework} lists {', '.join(run.devices)}")
            yield Link("kernel", "ok", "a forward and a backward pass agree with the CPU's")
            card, run = hold_a_card(len(inventory.gpus), framework)
        if not (card and run.passed and len(run.devices) == 1):
            cause = (
                f"A Ray actor was given card {card!r}, and could not use it: {run.output[-600:]}"
            )
            raise self._broken("ray", cause, fix_for(run.output, self._machine))
        yield Link("ray", "ok", f"an actor held card {card}, and ran the same pass on it")

    def _broken(self, link: str, cause: str, fix: str) -> BrokenLink:
        return BrokenLink(link, cause, fix, self._machine.is_container)


_NATIVE = " To check training without Docker, pass --native."


class _Holder:
    def run(self, framework: str, kind: str) -> tuple[str, verify.KernelRun]:
        return os.environ.get("CUDA_VISIBLE_DEVICES", ""), verify.run_kernel(framework, kind)


def hold_a_card(cards: int, framework: str, kind: str = "gpu") -> tuple[str, verify.KernelRun]:
    """Which card Ray gives an actor that asks for one, and how the kernel fares there."""
    plan = Plan(1, cards, SMALLEST_STORE, 1, {}, ())
    with tempfile.TemporaryDirectory() as logs, cluster.private_ray(plan, Path(logs)):
        import ray

        holder: Any = ray.remote(num_gpus=1)(_Holder).remote()
        try:
            card, run = ray.get(
                holder.run.remote(framework, kind), timeout=verify.KERNEL_SECONDS + 60
            )
        except ray.exceptions.RayError as error:
            return "", verify.KernelRun(str(error))
    return card, run
