"""Records an episode as a video."""

import shutil
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from harness.config import Experiment
from harness.envs.adapters import EnvAdapter
from harness.envs.schedule import EnvVariant, make_envs
from harness.errors import ConfigError

FRAMES_PER_SECOND, MAX_FRAMES = 12, 1000


class VideoRecorder:
    def __init__(self, path: Path, least_frames: int = 1, most_pixels: int | None = None) -> None:
        """It takes a frame before each action, in whole episodes, until it has `least_frames`."""
        self._path, self._frames = path, list[Image.Image]()
        self._least_frames, self._most_pixels = least_frames, most_pixels
        if path.suffix.lower() not in (".gif", ".mp4", ".webm"):
            raise ConfigError(f"--video {path} must end in .gif, .mp4 or .webm.")
        if path.suffix.lower() != ".gif" and not shutil.which("ffmpeg"):
            raise ConfigError(f"--video {path} needs ffmpeg. Install it, or ask for a .gif.")
        if not path.parent.is_dir():
            raise ConfigError(f"--video {path}: there is no folder {path.parent}.")

    @property
    def wants_more(self) -> bool:
        return len(self._frames) < self._least_frames

    def open_env(self, experiment: Experiment, variant: EnvVariant) -> EnvAdapter:
        """An environment that renders: as configured, or else with `render_mode="rgb_array"`."""
        rendering = replace(variant, pinned=variant.pinned | {"render_mode": "rgb_array"})
        for attempt in (variant, rendering):
            with suppress(ConfigError):
                (env,) = make_envs(experiment, [0], attempt)
                env.env.reset_arrays(0) if hasattr(env.env, "reset_arrays") else env.reset(0)
                if np.ndim(env.frame()) in (2, 3):
                    return env
                env.close()
        raise ConfigError("--video needs an environment whose render() returns an RGB array.")

    def add(self, env: EnvAdapter) -> None:
        if len(self._frames) < MAX_FRAMES:
            self._frames.append(Image.fromarray(np.array(env.frame(), np.uint8)).convert("RGB"))
            if self._most_pixels:
                self._frames[-1].thumbnail((self._most_pixels, self._most_pixels))

    def save(self) -> str:
        first, *rest = self._frames
        try:
            if self._path.suffix.lower() == ".gif":
                duration = 1000 // FRAMES_PER_SECOND
                first.save(self._path, save_all=True, append_images=rest, duration=duration, loop=0)
            else:
                self._encode()
        except (OSError, subprocess.CalledProcessError) as error:
            detail = getattr(error, "stderr", b"").decode(errors="replace") or error
            raise ConfigError(f"Cannot write {self._path}: {detail}") from None
        return str(self._path)

    def _encode(self) -> None:
        size = self._frames[0].size
        command = "ffmpeg -y -loglevel error -f rawvideo -pix_fmt rgb24 -s {}x{} -r {} -i -"
        # Players want this pixel format, and it wants even sides.
        command += " -vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p"
        subprocess.run(
            [*command.format(*size, FRAMES_PER_SECOND).split(), f"file:{self._path}"],
            input=b"".join(frame.resize(size).tobytes() for frame in self._frames),
            capture_output=True,
            check=True,
        )
