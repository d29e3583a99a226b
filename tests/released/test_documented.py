"""The commands, names and examples that the docs show keep working."""

import ast
import inspect
import pkgutil
import re
import runpy
import shlex
import textwrap

import pytest
import typer

import harness
from harness import config
from harness.cli.app import app
from harness.client import PolicyClient
from harness.config.messages import sections
from harness.inference.policy import Policy
from harness.serving.app import application
from tests.released.stored import STORED
from tests.support import ROOT, write
from tests.test_project import PAGES

TEXT = "\n".join(page.read_text() for page in PAGES if page.name != "development.md")
COMMANDS = typer.main.get_command(app).commands


def blocks(language, text=TEXT):
    return list(map(textwrap.dedent, re.findall(rf"```{language}\n(.*?)```", text, re.S)))


def test_each_command_takes_its_arguments():
    lines = re.findall(r"^(?:scripts/)?harness (.*)", "".join(blocks("bash")), re.M)
    for line in lines:
        name, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
        assert COMMANDS[name].make_context(name, arguments).args == [], line
    assert len(lines) > 40


def test_each_command_and_option_in_the_text_exists():
    found = re.findall(r"`harness ([a-z]+)([^`]*)`", TEXT)
    assert {name for name, _ in found} == COMMANDS.keys()
    for name, rest in found:
        options = {flag for each in COMMANDS[name].params for flag in each.opts}
        assert set(re.findall(r"--[\w-]+", rest)) <= options, (name, rest)


def test_each_python_name_exists_and_the_public_ones_are_documented():
    names = set(re.findall(r"\bharness(?:\.\w+)+", TEXT)) - {"harness.log"}
    assert all(map(pkgutil.resolve_name, names)) and len(names) > 8
    for name in harness.__all__:
        assert re.search(rf"(`|harness\.){name}\b", TEXT) and callable(getattr(harness, name))
    paragraph = re.search(r"`resume` returns.*?`HarnessError`", TEXT, re.S)[0]
    assert set(re.findall(r"`(\w+)`", paragraph)) <= set(harness.__all__)
    # Importing a submodule of the same name would replace the function.
    assert set(harness.__all__).isdisjoint(each.stem for each in (ROOT / "harness").iterdir())


def test_each_python_call_fits_its_signature():
    owners = {"harness": harness, "client": PolicyClient("127.0.0.1:1"), "policy": Policy}
    code, checked = [*blocks("python"), *re.findall(r"`(harness\.\w+\(.*?\))`", TEXT)], set()
    for call in (node for each in code for node in ast.walk(ast.parse(each))):
        owner, _, name = ast.unparse(getattr(call, "func", ast.Pass())).partition(".")
        if owner in owners:
            arguments = [None] * (len(call.args) + (owner == "policy"))
            signature = inspect.signature(getattr(owners[owner], name))
            signature.bind(*arguments, **{each.arg: None for each in call.keywords})
            checked.add(owner)
    assert checked == owners.keys()


def test_the_examples_that_use_a_run_do_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/sweep").symlink_to(STORED / "format-3/sweep-torch/run")
    (curves,) = (each for each in blocks("python") if "harness.curves" in each)
    exec(curves.replace("training.lr", "algorithm"), names := {})
    assert len(names["scores"]) == 2 * 3

    export = STORED / "format-3/self-play-torch/export"
    (tmp_path / "runs/NAME").symlink_to(export)
    env = runpy.run_path(str(ROOT / "tests/cases/games.py"))["Higher"](rounds=3)
    (playing,) = (each for each in blocks("python") if 'load_policy("runs/NAME")' in each)
    exec(playing, names := {"harness": harness, "env": env})
    assert names["actions"] == {}


EXAMPLES = blocks("yaml", TEXT.replace((ROOT / "docs/tutorial.md").read_text(), ""))


@pytest.mark.parametrize("text", EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_yaml_example_loads(tmp_path, text):
    write(tmp_path, {"env": {"source": "airnet"}}, "my.yaml")
    parent = "" if re.search(r"^(extends|env):", text, re.M) else "extends: my.yaml\n"
    assert config.load(write(tmp_path, parent + text)).trials


def test_each_setting_in_the_text_exists():
    known = {"model.use_lstm", "training.lambda"}
    for path, model in sections():
        known |= {".".join((*path, f.alias or name)) for name, f in model.model_fields.items()}
    tops = "env|model|training|resources|stop|checkpoint|search|curriculum|server|recovery"
    named = set(re.findall(rf"(?:`|--set '?)((?:{tops})\.\w+)(?![\w(])", TEXT))
    files = {name for name in named if name.endswith((".py", ".json", ".yaml"))}
    # That one is an attribute of RLlib's runners.
    assert named - files - known == {"env.envs"} and len(named) > 80


def test_each_http_route_is_served():
    served = application(None).openapi()["paths"]
    routes = re.findall(r"`(GET|POST) (/[\w/]+)`", TEXT)
    for method, path in routes:
        assert method.lower() in served[path.replace("ID", "{episode_id}")]
    assert len(routes) >= 4
