"""`${VARIABLE}`, and the secrets that a run does not store."""

import json
import shutil

import pytest
import yaml

from harness import ConfigError, config, evaluate, export, redaction, report
from harness.config import secret_store, variables
from harness.config.yaml_io import dump
from harness.runs.provenance import without_credentials
from tests.released.stored import STORED
from tests.support import CASES, FRAMEWORKS, write


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A machine that knows no secret yet."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for owner, name in ((secret_store, "_values"), (secret_store, "_names"), (redaction, "_known")):
        monkeypatch.setattr(owner, name, type(getattr(owner, name))())


def loaded(folder, args, *overrides, **settings):
    path = write(folder, {"env": {"source": "airnet", "args": args}} | settings)
    return config.load(path, overrides)


def holders(folder, text=b"MADEUP"):
    return [each for each in folder.rglob("*") if each.is_file() and text in each.read_bytes()]


@pytest.mark.parametrize(
    "args",
    [
        {"api_key": "MADEUP"},
        {"apiKey": "MADEUP"},
        {"dbPassword": "MADEUP with spaces"},
        {"token": "MADEUP"},
        {"key": "MADEUP-1234"},
        {"api_keys": ["MADEUP1", "MADEUP2"]},
        {"credentials": {"user": "me", "value": "MADEUP"}},
        {"headers": {"X-Api-Key": "MADEUP", "Other": "Bearer MADEUP123"}},
        {"db": "postgres://me:MADE@UP:MADEUP@localhost:5/x"},
        {"db": "host=a password=MADEUP user=${USER:-me}", "more": "$${A}"},
        {"url": "https://localhost/a?x=1&access_token=MADEUP&y=2"},
        {"command": ["sim", "--token", "MADEUP"], "line": "sim --password MADEUP"},
    ],
    ids=lambda args: next(iter(args)),
)
def test_a_secret_reaches_the_code_and_not_the_stored_settings(tmp_path, monkeypatch, args):
    monkeypatch.delenv("USER", raising=False)
    study = loaded(tmp_path, args)
    assert "MADE" not in dump(study.resolved()) + repr(study)
    expected = json.dumps(args).replace("${USER:-me}", "me").replace("$$", "$")
    assert variables.revealed(study.experiment.env.args) == json.loads(expected)


def test_ordinary_arguments_stay_as_they_are(tmp_path):
    args = {"num_tokens": 5, "key": "red", "has_key": True, "token": "X", "secret": 7}
    args |= {"obs_key": "agent_0_position", "tokens": ["circle", "square"], "tokenizer": "bytewise"}
    args |= {"url": "http://localhost:80/a@b", "credentials": __file__, "cost": "$5 ${a.b}"}
    study = loaded(tmp_path, args)
    assert study.resolved()["env"]["args"] == variables.revealed(study.experiment.env.args) == args


def test_every_block_of_arguments_loses_its_secrets(tmp_path):
    settings = {
        "curriculum": {"stages": [{"args": {"token": "MADEUP1"}, "until": 1}, {"args": {}}]},
        "evaluation": {"args": {"token": "MADEUP2"}},
        "model": {"custom": "m.py:M", "custom_model_config": {"token": "MADEUP3"}},
        "search": {"space": {"env.args.password": {"grid": ["MADEUP4", 123456]}}},
        "tracking": {"mlflow": {"uri": "http://me:MADEUP5@localhost"}},
    }
    wrappers = "env.wrappers=[{source: 'w.py:f', args: {token: MADEUP6}}]"
    drawn = "env.randomize={api_key: {choice: [MADEUP7]}}"
    study = loaded(tmp_path, {}, wrappers, drawn, **settings)
    assert not any(text in repr(study) for text in ("MADEUP", "123456"))
    passwords = [variables.revealed(each.experiment.env.args)["password"] for each in study.trials]
    assert passwords == ["MADEUP4", 123456]


def test_a_variable_is_read_when_it_is_needed_and_stored_as_written(tmp_path, monkeypatch):
    args = {"size": "${N}", "on": "${ON}", "password": "${N}", "path": "a/${N}/${B:-b}/$${N}"}
    monkeypatch.setenv("N", "12")
    monkeypatch.setenv("ON", "false")
    study = loaded(tmp_path, args, "stop.iterations=${N}", notes="${N} $${N}")
    assert (study.experiment.stop.iterations, study.experiment.notes) == (12, "12 ${N}")
    monkeypatch.setenv("N", "13")
    again = config.load(write(tmp_path, dump(study.resolved()))).experiment
    assert (again.env.args, again.notes) == (args, "12 ${N}")
    expected = {"size": 13, "on": False, "password": "13", "path": "a/13/b/${N}"}
    assert variables.revealed(again.env.args) == expected


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ("env: {source: airnet, args: {a: '${NOT_SET}'}}", "env.args.a needs the variable NOT_SET"),
        ("env: {source: airnet}\nname: ${NOT_SET}", "yaml:2: name needs the variable NOT_SET"),
        ("env: {source: airnet, args: {a: ${N}}}", 'a variable needs quotes: "${NAME}"'),
    ],
)
def test_a_variable_that_cannot_be_read_is_named(tmp_path, cli, settings, error):
    result = cli("check", write(tmp_path, settings))
    assert result.returncode == 2 and error in result.stderr


def test_composes_env_file_has_the_variables_that_are_not_set(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("# A=0\r\nA=a#1 # Why\r\nexport B='b #2'\nC=file\nD=\n")
    monkeypatch.setenv("HARNESS_ENV_FILE", str(tmp_path / ".env"))
    monkeypatch.setenv("C", "shell")
    assert variables.revealed("${A}|${B}|${C}|${D}") == "a#1|b #2|shell|"


def test_a_command_and_a_remote_lose_their_secrets():
    command = ["--token", "abcdef", "a.password=b", "a={api_key: 'c', n: 1}", "--set", "key=red"]
    expected = ["--token", "***", "a.password=***", "a={api_key: ***, n: 1}", "--set", "key=red"]
    assert redaction.blanked_command(command) == expected
    assert without_credentials("https://a:b@c@host/x.git?t=1") == "https://host/x.git"
    assert without_credentials("git@host:x.git") == "git@host:x.git"


def test_what_is_made_from_an_older_run_has_none_of_its_secrets(tmp_path, cli):
    runs = [tmp_path / "runs" / name for name in ("a", "b")]
    for run in runs:
        shutil.copytree(STORED / "format-1" / FRAMEWORKS[0], run)
        settings = yaml.safe_load((run / "experiment.yaml").read_text())
        args = {"token": f"MADEUP_{run.name}", "text": "${NOT_SET}"}
        settings["env"]["wrappers"] = [{"source": "source/w.py:wrap", "args": args}]
        write(run, settings)
        (run / "source/w.py").write_text(
            "def wrap(env, token, text):\n"
            "    assert (token[:4], text) == ('MADE', '${NOT_SET}')\n"
            "    return env\n"
        )
        summary = json.loads((run / "summary.json").read_text())
        summary["trials"][0]["warnings"] = [f"It refused MADEUP_{run.name}."]
        (run / "summary.json").write_text(json.dumps(summary))
    (tmp_path / "made").mkdir()
    report(tmp_path / "runs", out=tmp_path / "made/report.html")
    export(runs[0], out=tmp_path / "made/export")
    assert holders(tmp_path / "made") == []
    assert "MADEUP" not in cli("diff", *runs).stdout + str(evaluate(runs[0], episodes=1))


@pytest.mark.ray
def test_a_run_holds_no_secret_and_resumes_on_this_machine(tmp_path, cli, framework):
    shutil.copy(CASES / "remote.py", tmp_path)
    (tmp_path / "credentials.json").write_text("MADEUP-file")
    (tmp_path / "late.txt").write_text("2")
    args = {"api_key": "MADEUP-yaml", "url": "${SIM_URL}"}
    settings = {
        "framework": framework,
        "env": {"source": "remote.py:Remote", "args": args},
        "training": {"train_batch_size": 40, "minibatch_size": 40, "num_epochs": 1},
        "resources": {"gpu": "none", "env_runners": 1},
        "evaluation": {"final_episodes": 0},
        "report": {"play": False},
        "stop": {"iterations": 1},
    }
    here = {"cwd": tmp_path, "env": {"SIM_URL": "sim://MADEUP-variable"}}
    options = "--set", "env.args.password=MADEUP-set", "--out", "run"
    result = cli("train", write(tmp_path, settings), *options, **here)
    assert result.returncode == 0, result.stderr
    assert {each.stat().st_mode & 0o777 for each in holders(secret_store.folder())} == {0o600}

    (tmp_path / "late.txt").write_text("200")
    secret_store._values.clear()
    result = cli("resume", "run", "--set", "stop.iterations=2", **here)
    assert result.returncode == 0, result.stderr
    (trial,) = json.loads((tmp_path / "run/summary.json").read_text())["trials"]
    assert (trial["return_mean"], trial["task"]) == (2, 0)
    assert holders(tmp_path / "run") == []

    shutil.rmtree(secret_store.folder())
    secret_store._values.clear()
    result = cli("evaluate", "run", **here)
    assert result.returncode == 2
    assert "env.args.api_key has a secret" in result.stderr and "export HARNESS_" in result.stderr


@pytest.mark.parametrize(
    "setting", ["name", "notes", "init_from", "training.lr", "tracking.wandb.entity"]
)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SIM_KEY", "MADEUP"),
        ("TOKEN_OF_LAB", "MADEUP"),
        ("WHERE", "s3://me:MADEUP@localhost/run"),
        ("ANY", "MADEUP0123456789abc"),
    ],
)
def test_a_setting_that_is_stored_by_value_takes_no_secret(
    tmp_path, monkeypatch, setting, name, value
):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=f"{setting} is stored with its value") as caught:
        loaded(tmp_path, {}, f"{setting}=${{{name}}}")
    assert "MADEUP" not in str(caught.value)


@pytest.mark.parametrize(
    "args",
    [
        {"api_key_2": "MADEUP", "password_prod": "MADEUP", "SECRET_KEY_BASE": "MADEUP"},
        {
            "tokens": ["MADEUP1a2b3c4d"],
            "hftoken": "MADEUP1a2b3c",
            "license": "MADEUP-A1B2-C3D4-E5F6",
        },
        {
            "json": '{"password": "MADEUP"}',
            "headers": ["X-Api-Key: MADEUP", "Authorization: Basic MADEUP"],
        },
        {"dsn": "me:MADEUP@tcp(localhost:3306)/db", "id": "eyJMADEUPhbGci.eyJzdWIiOiIx.abc"},
        {"notify": "https://hooks.example.test/services/T0/B0/MADEUP1a2b3c4d5e6f"},
    ],
)
def test_secrets_are_known_by_other_names_and_forms(args):
    held = variables.taken_in(args, ("env", "args"), str)
    assert "MADEUP" not in str(held)
    assert variables.revealed(held, ("env", "args")) == args


def test_words_under_such_names_are_no_secrets():
    args = {"secret": "banana", "sort_key": "arrivalTime", "eos_token": "<|end|>"}
    args |= {"passage": "corridor_12_3_4", "keyframes": "run2024v1", "author": "Smith2021a"}
    assert variables.taken_in(args, ("env", "args"), str) == args


@pytest.mark.parametrize("value", [None, "MADEUP-set"])
def test_a_variables_default_may_be_a_secret(monkeypatch, value):
    if value:
        monkeypatch.setenv("SIM_KEY", value)
    held = variables.taken_in({"api_key": "${SIM_KEY:-MADEUP-default}"}, ("env", "args"), str)
    assert "MADEUP" not in str(held)
    assert variables.revealed(held, ("env", "args")) == {"api_key": value or "MADEUP-default"}


def test_a_secret_is_blanked_as_json_writes_it_and_from_a_file_of_credentials(tmp_path):
    (file := tmp_path / "credentials.json").write_text('{"user": "someone", "key": "MADEUP-file"}')
    redaction.remember_file(str(file))
    redaction.remember("MADEUPä")
    assert redaction.blanked("someone MADEUP-file MADEUP\\u00e4") == "someone *** ***"
