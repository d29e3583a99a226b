"""The live page of a folder's runs. Neither of its two routes takes a path or changes anything."""

import glob
import hashlib
import ipaddress
import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from uvicorn.middleware.wsgi import WSGIMiddleware  # type: ignore[attr-defined]

from harness import invocation, usercode
from harness.config.settings import Server
from harness.config.yaml_io import read_file
from harness.errors import ConfigError
from harness.reporting import page
from harness.reporting.configuration import RunResults
from harness.reporting.listing import Overview, check_readable, find_runs, overview_of
from harness.reporting.plots import Plots
from harness.reporting.ranking import rank
from harness.runs.directory import EXPERIMENT, SUMMARY
from harness.runs.trial_directory import RESULTS
from harness.serving import address
from harness.serving.server import ServerThread

CHOSEN_BY_DEFAULT = 6


def serve(
    folder: Path, host: str, port: int, say: Callable[[str], None], new_token: bool, board: bool
) -> None:
    """Answer requests until KeyboardInterrupt. With `board`, TensorBoard does."""
    check_readable(folder, "watch")
    if not host.strip():
        raise ConfigError("--host is empty. Leave it out to listen on this machine alone.")
    query = "?token=$HARNESS_TOKEN" if address.token() else ""
    if new_token and not address.token():
        os.environ["HARNESS_TOKEN"] = secrets.token_hex(16)
        query = f"?token={address.token()}"
    listener = address.listen(Server(host=host, port=port), "--host or --port")
    app = _tensorboard(folder) if board else _application(LiveFolder(folder))
    is_any = ipaddress.ip_address(listener.getsockname()[0]).is_unspecified
    name = "127.0.0.1" if is_any else f"[{host}]" if ":" in host else host
    with closing(ServerThread(app, listener, host)) as server:
        say(f"Watching {folder} at http://{name}:{port}/{query}")
        server.wait()


def _application(folder: "LiveFolder") -> FastAPI:
    app = FastAPI(openapi_url=None)
    # Long runs take seconds to read, so begin before the user opens the page.
    threading.Thread(target=folder.content, args=[None], daemon=True).start()

    @app.get("/")
    def whole_page(request: Request) -> Response:
        def read_content() -> page.Content:
            content = folder.content(request.query_params.getlist("run") or None)
            return [("list", content["list"]), *content["parts"]], content["data"]

        pieces = page.render(folder.path.name, read_content, is_live=True)
        return StreamingResponse(pieces, media_type="text/html")

    @app.get("/data")
    def update(request: Request, version: str = "") -> Response:
        content = folder.content(request.query_params.getlist("run") or None, version)
        return Response(json.dumps(content), media_type="application/json")

    @app.exception_handler(ConfigError)
    @app.exception_handler(OSError)
    def unreadable(_: Request, error: Exception) -> Response:
        return PlainTextResponse(str(error).encode(errors="replace"), 500)

    return app


def _tensorboard(folder: Path) -> Any:
    """TensorBoard as an application for our own server, because its server takes no token."""
    if not usercode.is_installed("tensorboard"):
        fix = invocation.how_to_install("tensorboard")
        raise ConfigError(f"--tensorboard needs its package. {fix}")
    from tensorboard import program  # type: ignore[import-untyped]

    made = []

    def no_server(app: Any, flags: Any) -> Any:
        made.append(app)
        return SimpleNamespace(serve_forever=lambda: None, get_url=lambda: "")

    board = program.TensorBoard(server_class=no_server)
    board.configure(logdir=str(folder), load_fast="false")  # The fast loader has its own port.
    board.launch()
    return WSGIMiddleware(made[0])


class LiveFolder:
    """Reads only what has changed since the last time that it was asked."""

    def __init__(self, folder: Path) -> None:
        self.path = folder.resolve()
        self._lock = threading.Lock()
        self._overviews: dict[Path, tuple[object, Overview]] = {}
        self._results: dict[str, tuple[object, RunResults | str]] = {}
        """By name, the stamps of a run's files, and its results or why they cannot be read."""

    def content(self, names: Sequence[str] | None, known_version: str = "") -> dict[str, Any]:
        """`names` choose among the listed runs. Default: those running, and then the newest.

        The report is left out if it is still the version that the caller has.
        """
        with self._lock:
            runs = self._runs(warnings := list[str]())
            running = [name for name, run in runs.items() if run.status == "running"]
            if names is None:
                names = list(runs)[: max(CHOSEN_BY_DEFAULT, len(running))]
            chosen = [name for name in runs if name in names]
            self._results = {name: self._open(name, runs[name]) for name in {*chosen, *running}}
            progress = {name: _progress(self._results[name][1]) for name in running}
            rows = [(name, run, progress.get(name), name in chosen) for name, run in runs.items()]
            stamps = [(name, self._results[name][0]) for name in chosen]
            version = hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16]
            listing = {"list": page.macros("list.html").runs(rows, warnings), "version": version}
            if version == known_version:
                return listing
            parts, data = _report([self._results[name][1] for name in chosen])
            return listing | {"parts": parts, "data": data}

    def _runs(self, warnings: list[str]) -> dict[str, Overview]:
        """By their paths in the folder: the running ones first, and then from the newest."""
        known, self._overviews = self._overviews, {}
        for run in find_runs(self.path, warnings):
            if link := self._link_outside([run, *_files_in(run, only_links=True)]):
                warnings.append(f"{link} is a link out of the folder, so that run is left out.")
                continue
            stamp, (known_stamp, found) = _stamp(run / SUMMARY), known.get(run, (None, None))
            # A run can be killed, and a damaged one mended, with no change to its summary.
            if not found or stamp != known_stamp or found.status in ("running", "damaged"):
                found = overview_of(run)
            self._overviews[run] = stamp, found
        # Running runs go by their paths, as by time they would change places with each result.
        in_order = sorted(
            (found for _, found in self._overviews.values()),
            key=lambda run: (
                (True, run.path) if run.status == "running" else (False, run.updated or "")
            ),
            reverse=True,
        )
        return {os.path.relpath(each.path, self.path): each for each in in_order}

    def _open(self, name: str, found: Overview) -> tuple[object, RunResults | str]:
        run = self.path / name
        files = [*_files_in(run), *_below(run, f"tune/*/{RESULTS}")]
        stamp = found.status, sorted(map(_stamp, files))
        known_stamp, earlier = self._results.get(name, (None, ""))
        if stamp == known_stamp:
            return stamp, earlier
        results = (each for depth in range(4) for each in _below(run, "tune" + "/*" * depth))
        if link := self._link_outside(results):
            return stamp, f"{link} is a link out of the folder, so {name} is not shown."
        if found.status == "running" and not (run / EXPERIMENT).exists():
            return stamp, f"{name} is starting."
        try:
            if "extends" in read_file(run / EXPERIMENT)[0]:
                return stamp, f"{name} is not shown: its {EXPERIMENT} extends another file."
            return stamp, RunResults(run, None if isinstance(earlier, str) else earlier)
        except (ConfigError, OSError) as error:
            return stamp, f"{name} is not shown. {error}"

    def _link_outside(self, paths: Iterable[Path]) -> Path | None:
        outside = (p for p in paths if not Path(os.path.realpath(p)).is_relative_to(self.path))
        return next((each.relative_to(self.path) for each in outside), None)


def _files_in(run: Path, *, only_links: bool = False) -> list[Path]:
    try:
        with os.scandir(run) as entries:
            wanted = (each for each in entries if each.is_symlink() or not only_links)
            return [Path(each) for each in wanted if each.is_file()]
    except OSError:
        return []


def _below(run: Path, pattern: str) -> list[Path]:
    """Unlike `Path.glob`, this raises nothing if a folder is deleted meanwhile."""
    return [run / each for each in glob.glob(pattern, root_dir=run)]


def _stamp(file: Path) -> tuple[int, ...]:
    try:
        found = file.stat()
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_mtime_ns


def _report(opened: Sequence[RunResults | str]) -> page.Content:
    runs = [each for each in opened if not isinstance(each, str)]
    warnings = [each for each in opened if isinstance(each, str)]
    warnings += [text for each in runs for text in each.warnings]
    for ranking in (rankings := rank(runs)):
        ranking.add_playback(ranking.best.stored_playback())
    return page.content(runs, list(map(Plots, rankings)), warnings)


class Progress(NamedTuple):
    share: float | None
    """None if only a return or a score can stop the run."""
    seconds_left: float | None
    gpu: str
    silent_seconds: float | None
    """Since the latest result, if that is much longer than an iteration has taken."""


def _progress(results: RunResults | str) -> Progress | None:
    if isinstance(results, str):
        return None
    stop, started = results.study.experiment.stop, results.run.summary.trials
    shares = [stop.share_done(t.iterations, t.env_steps, t.seconds) for t in started]
    left = [  # A resumed run's trials are `interrupted` while they wait for their turn.
        1 - share if trial.status in ("running", "interrupted") else 0.0
        for trial, share in zip(started, shares, strict=True)
    ]
    left += [1.0] * (len(results.study.trials) - len(started))
    at_once = results.run.plan.get("plan", {}).get("concurrent_trials") or 1
    pace = sum(t.seconds for t in started) / sum(shares) if sum(shares) else None
    going = [h for t in started if t.status == "running" and (h := results.histories[t.id])]
    silence = min((time.time() - each.written_at for each in going), default=0)
    usual = max((t.seconds / t.iterations for t in started if t.iterations), default=0)
    return Progress(
        1 - fmean(left) if stop.has_budget else None,
        None if pace is None else pace * max(sum(left) / at_once, *left),
        _gpu_use([each.last for each in going]) if going else "",
        silence if silence > max(30, 3 * usual) else None,
    )


def _gpu_use(latest: list[dict[str, Any]]) -> str:
    """Trials that share a GPU read the same figures, so these are not added up."""
    readings = [each.get("gpu", {}) for each in latest]
    shares = [each["utilisation"] for each in readings if "utilisation" in each]
    memory = [each["memory_mib"] for each in readings if "memory_mib" in each]
    parts = [f"{fmean(shares):.0f}%"] if shares else []
    parts += [f"{max(memory):,.0f} MiB"] if memory else []
    is_on_cpu = all(each.get("learner_device") == "cpu" for each in latest)
    return ", ".join(parts) or ("none: on the CPU" if is_on_cpu else "unknown")
