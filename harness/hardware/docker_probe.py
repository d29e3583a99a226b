"""Starts a Docker container with the GPU, which is the only reliable test that the engine can."""

import io
import os
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import requests

import docker

LABEL = "harness.framework"
"""The label on the images that the Dockerfile builds."""


class EngineError(Exception):
    def __init__(self, text: str, *, is_absent: bool = False) -> None:
        super().__init__(text)
        self.is_absent = is_absent


@dataclass(frozen=True)
class ProbeResult:
    refusal: str | None = None
    """Why the engine would not start the container."""
    stdout: str = ""
    stderr: str = ""


class Engine:
    def __init__(self) -> None:
        try:
            self._client = docker.from_env(timeout=30)
            info = self._client.info()
        except (docker.errors.DockerException, requests.RequestException) as error:
            raise EngineError(str(error), is_absent="No such file" in str(error)) from None
        self.description = f"Engine {info['ServerVersion']} on {info['OperatingSystem']}"
        self.is_rootless = "name=rootless" in (info.get("SecurityOptions") or [])

    def our_image(self, framework: str | None) -> str | None:
        """The newest image that was built from the Dockerfile."""
        label = f"{LABEL}={framework}" if framework else LABEL
        images = [each for each in self._client.images.list(filters={"label": label}) if each.tags]
        return max(images, key=lambda each: each.attrs["Created"]).tags[0] if images else None

    def run(
        self, image: str, command: list[str], seconds: float, *, gpu: bool = True
    ) -> ProbeResult:
        """Run a container with no network, as the GPU services would be run, and remove it."""
        request = docker.types.DeviceRequest(driver="nvidia", count=-1, capabilities=[["gpu"]])
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
        container = None
        try:
            container = self._client.containers.create(
                image,
                command,
                device_requests=[request] if gpu else [],
                environment={} if chosen is None else {"CUDA_VISIBLE_DEVICES": chosen},
                network_mode="none",
                shm_size="1g",
                cap_drop=["ALL"],
            )
            container.start()
            container.wait(timeout=seconds)
            out, err = (
                container.logs(stdout=is_out, stderr=not is_out) for is_out in (True, False)
            )
            return ProbeResult(None, out.decode(errors="replace"), err.decode(errors="replace"))
        except docker.errors.APIError as error:
            return ProbeResult(str(error.explanation))
        except requests.RequestException:
            return ProbeResult(stderr=f"The container did not end in {seconds:.0f} seconds.")
        finally:
            if container:
                with suppress(docker.errors.APIError):
                    container.remove(force=True)

    @contextmanager
    def empty_image(self) -> Iterator[str]:
        """An empty image. It needs no registry, and shows whether a GPU request is refused."""
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w"):
            name = "harness-probe:empty"
        images: Any = self._client.api
        images.import_image_from_data(archive.getvalue(), repository=name)
        try:
            yield name
        finally:
            with suppress(docker.errors.APIError):
                images.remove_image(name, force=True)
