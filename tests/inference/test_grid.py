"""`evaluate --grid` and `--csv`."""

import csv
import json

import pytest

from harness import ConfigError
from harness.inference import evaluation
from harness.inference.grid import values_of, variants_of
from tests.backends.support import settings
from tests.support import harness


@pytest.fixture
def run(build, save, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "OMP_WAIT_POLICY"):  # The command sets them.
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    return save(build(settings("variants.py:Paid")))


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("listed", "values"),
    [
        ("1, 010,5e-5,true,null,-2", [1, 10, 5e-5, True, None, -2]),
        ("[1,2],[3, [4]],[]", [[1, 2], [3, [4]], []]),
        ("{a: 1, b: 2},{a: 3}", [{"a": 1, "b": 2}, {"a": 3}]),
        ("""'a,b',"1",it's,é=x,my.py:Env""", ["a,b", "1", "it's", "é=x", "my.py:Env"]),
    ],
)
def test_values_are_split_outside_brackets_and_quotes(listed, values):
    variants = variants_of([f"env.args.x={listed}"], ())
    assert [values_of(each)["env.args.x"] for each in variants] == values


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["env.args.x"], "write it as path=a,b,c"),
        (["env.args.x="], "write it as path=a,b,c"),
        *(([f"env.args.x={text}"], "a comma between") for text in ("1,,2", "1,", "[1,2", "1]#")),
        (["env.args.x=1,01"], "it has 01 twice"),
        (["env.args.x=!!binary YQ=="], "is no number, text"),
        (["training.lr=1,2"], "--grid training.lr=1,2 would be ignored"),
        (["env.args.x=1", "env.args.x=2"], "set the same thing"),
        (["env.args.x.y=1", "env.args.x={y: 2}"], "set the same thing"),
        (["env.args.wind=1,2"], "--set env.args.wind.speed=3 would be ignored"),
        ([f"env.args.x{n}=1,2" for n in range(10)], "1,024 variants"),
    ],
)
def test_a_bad_grid_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        variants_of(options, ["env.args.wind.speed=3"])


def test_every_combination_is_played_on_the_same_seeds(run, cli, tmp_path):
    grid = "--grid", "env.args.steps=2,3", "--grid", "env.args.tips=[1,2],[5]"
    options = "--set", "env.args.wage=10", "--episodes", 3, "--seed", 4, "--csv", tmp_path / "t.csv"
    result = cli("evaluate", run, *grid, *options, "--json")
    variants = json.loads(result.stdout)["variants"]
    assert [(*each["values"].values(), each["returns"]) for each in variants] == [
        (2, [1, 2], [24, 25, 26]),
        (2, [5], [24, 25, 26]),
        (3, [1, 2], [34, 35, 36]),
        (3, [5], [34, 35, 36]),
    ]
    rows = rows_of(tmp_path / "t.csv")
    assert [row["env.args.tips"] for row in rows] == ["[1, 2]", "[5]"] * 2
    # Three returns that are 1 apart have a standard error of 1 / sqrt(3), and Student's t is 4.303.
    expected = {"return_mean": 35, "return_low": 32.516, "return_high": 37.484, "info/tips": 5}
    expected |= {"episode_len_mean": 3, "random/return_mean": 35, "env.args.steps": 3, "seed": 4}
    assert {key: float(rows[3][key]) for key in expected} == pytest.approx(expected, abs=1e-3)

    printed = cli("evaluate", run, *grid, *options).stdout
    assert "3 [5] 35 32.5 to 37.5 35 3 5" in " ".join(printed.split())


def test_text_in_the_csv_is_no_formula(run, cli, tmp_path):
    grid = "--grid", "env.args.label='=1+1',-2"
    cli("evaluate", run, *grid, "--episodes", 1, "--csv", tmp_path / "t.csv")
    cells = [(row["env.args.label"], row["return_low"]) for row in rows_of(tmp_path / "t.csv")]
    assert cells == [("'=1+1", ""), ("-2", "")]


def test_csv_without_a_grid_has_one_row(run, cli, tmp_path):
    cli("evaluate", run, "--episodes", 3, "--csv", tmp_path / "t.csv")
    assert [row["return_mean"] for row in rows_of(tmp_path / "t.csv")] == ["3.0"]


def test_what_cannot_work_is_refused_before_any_episode(run, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "_play", lambda *_: pytest.fail("An episode was played."))
    wages = "--grid", "env.args.wage=1,2"
    refusals = {
        (*wages, "--against", "random"): "--grid cannot be used with --against",
        (*wages, "--video", tmp_path / "a.gif"): "--grid cannot be used with --video",
        ("--csv", tmp_path / "t.csv", "--against", "random"): "--csv cannot be used with --against",
        (*wages, "--csv", tmp_path / "none/t.csv"): "there is no folder",
        (*wages, "--csv", tmp_path): "is a folder",
        ("--grid", "env.args.width=1,2"): "With --grid env.args.width=2: ",
        ("--grid", "evaluation.explore=true,3"): "With --grid evaluation.explore=3: ",
        ("--grid", "env.args.wgae=1,2"): "does not read it. Did you mean wage?",
        (
            "--grid",
            "evaluation.explore=true,false",
            "--explore",
        ): "--explore or --greedy overrules it",
        (*wages, "--grid", "evaluation.args.wage=3,4"): "evaluation.args.wage would be ignored",
    }
    for options, message in refusals.items():
        result = cli("evaluate", run, *options)
        assert result.returncode == 2 and message in result.stderr, result


def test_no_variant_inherits_the_globals_of_another(build, save):
    run = save(build(settings("copies.py:KeepsItsFirstPrice")))
    result = harness("evaluate", run, "--grid=env.args.price=2,3", "--episodes=1", "--json")
    assert [each["return_mean"] for each in json.loads(result.stdout)["variants"]] == [2, 3]
