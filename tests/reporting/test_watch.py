import http.client
import json
import os
import re
import shutil
from urllib.parse import quote, urlsplit

import pytest

from harness.reporting.playback import Playback
from harness.reporting.watch import LiveFolder
from harness.runs.directory import RunDirectory
from tests.released.stored import STORED
from tests.reporting.runs import make_run
from tests.reporting.watching import watching


def fetch(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as response:
        answer = response.status, response.read().decode(), response.headers
    connection.close()
    return answer


def text_of(html):
    return " ".join(re.sub("<[^>]+>", " ", html).split())


def test_it_serves_nothing_outside_its_folder_runs_no_code_and_writes_nothing(tmp_path):
    folder, secret = tmp_path / "runs", make_run(tmp_path / "outside", "SECRET", {1: [424242]})
    (folder / "trap").mkdir(parents=True)
    (folder / "trap/env.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    make_run(folder / "trap", "trap", {1: [1]}, env={"source": "env.py:Env"})
    (folder / "linked").symlink_to(secret)
    for number, name in enumerate(["summary.json", "tune/trial_000/result.json"]):
        (file := make_run(folder / str(number), "a", {1: [1]}) / name).unlink()
        file.symlink_to(secret / name)
    extending = make_run(folder / "extending", "b", {1: [1]})
    (extending / "experiment.yaml").write_text(f"extends: {secret}/experiment.yaml")
    before = {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*")}
    with watching(folder) as url:
        assert url.startswith("http://127.0.0.1:")
        for path in (
            "/data",
            "/data?run=../outside/run",
            f"/data?run={secret}",
            "/data?run=linked",
        ):
            status, body, _ = fetch(url, path)
            assert status == 200 and "SECRET" not in body and "424,242" not in body
        body = fetch(url, "/data")[1]
        assert body.count("is a link out of the folder") == 3 and "extends another file" in body
        assert "env.py:Env" in body
        for path in ("/trap/env.py", "/../outside/run/summary.json", "/docs", "/openapi.json"):
            assert fetch(url, path)[0] == 404
        assert {fetch(url, "/", method)[0] for method in ("POST", "PUT", "DELETE")} == {405}
        assert fetch(url, "/", Host="site.example")[0] == 403
    assert {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*")} == before


def test_another_address_needs_a_token(tmp_path, cli, monkeypatch):
    monkeypatch.delenv("HARNESS_TOKEN", raising=False)
    result = cli("watch", tmp_path, "--host", "0.0.0.0")
    assert result.returncode == 2 and "needs a token" in result.stderr
    assert "No such file" in cli("watch", tmp_path / "missing").stderr
    with watching(tmp_path, HARNESS_TOKEN="right") as url:
        assert "right" not in url
        assert {fetch(url, path)[0] for path in ("/", "/data", "/?token=%C3%A9")} == {401}
        assert fetch(url, "/data", Authorization="Bearer right")[0] == 200
        cookie = fetch(url, "/?token=right")[2]["Set-Cookie"].partition(";")[0]
        assert "right" not in cookie and "no run here yet" in fetch(url, "/data", Cookie=cookie)[1]


def test_tensorboard_has_the_same_guard_and_a_token_can_be_pasted_as_it_is(tmp_path):
    token = "a+b/c%41&d="
    with watching(tmp_path, "--tensorboard", HARNESS_TOKEN=token) as url:
        assert fetch(url, "/data/environment")[0] == fetch(url, "/?token=a+b")[0] == 401
        assert fetch(url, f"/?token={quote(token)}")[0] == 200
        cookie = fetch(url, f"/?token={token}")[2]["Set-Cookie"].partition(";")[0]
        assert str(tmp_path) in fetch(url, "/data/environment", Cookie=cookie)[1]
        assert fetch(url, "/data/runs", Cookie=cookie, Origin="http://127.0.0.1:1")[0] == 403


def test_the_list_has_progress_time_left_gpu_use_and_the_true_status(tmp_path):
    run = make_run(tmp_path, "a", {1: [5], 2: [7]}, "running", stop={"iterations": 8})
    folder = LiveFolder(tmp_path)
    with RunDirectory(run).held():
        first = folder.content(None)
        assert "run running 25% 0:02:00 6%, 1,200 MiB 40 7 airnet" in text_of(first["list"])
        assert "parts" not in folder.content(None, first["version"])
        for results in run.glob("tune/*/result.json"):
            os.utime(results, (0, results.stat().st_mtime - 600))
        assert "with no result for 0:10:0" in text_of(folder.content(None)["list"])
    killed = folder.content(None, first["version"])
    assert "run interrupted 40" in text_of(killed["list"]) and "parts" in killed


def test_a_resumed_sweeps_waiting_trials_are_not_done(tmp_path):
    run = make_run(tmp_path, "a", {1: [5], 2: [7]}, "interrupted", stop={"iterations": 8})
    summary = json.loads((run / "summary.json").read_text())
    summary["status"] = summary["trials"][0]["status"] = "running"
    (run / "summary.json").write_text(json.dumps(summary))
    with RunDirectory(run).held():
        assert "run running 25%" in text_of(LiveFolder(tmp_path).content(None)["list"])


def test_a_new_run_is_shown_against_the_random_level_of_an_earlier_one(tmp_path):
    earlier = make_run(tmp_path / "a", "a", {1: [5]})
    Playback("trial_000", 2, {"score": (-3, 1)}, 100, 2, b"GIF89a").write(earlier)
    make_run(tmp_path / "b", "b", {1: [7]})
    html = "".join(dict(LiveFolder(tmp_path).content(None)["parts"]).values())
    assert "A random policy gets -3 ± 2" in text_of(html) and "<img" not in html


@pytest.mark.parametrize("number", [1, 2, 3])
def test_stored_runs_are_shown(tmp_path, number):
    folder = shutil.copytree(STORED / f"format-{number}", tmp_path / "runs")
    content = LiveFolder(folder).content(None)
    assert content["list"].count("checked") == min(6, len(list(folder.rglob("summary.json"))))
    assert "not shown" not in json.dumps(content["parts"]) and content["data"]
