from pathlib import Path

import pytest
import yaml

from harness import ConfigError
from harness.config import load
from harness.config.loading import QUICKSTART
from harness.config.yaml_io import dump
from tests.support import ROOT, write

ENV = "env: {source: airnet}\n"
SHIPPED = sorted((ROOT / "configs").rglob("*.yaml"))


def error_from(folder, text, *overrides):
    with pytest.raises(ConfigError) as caught:
        load(write(folder, text, "x.yaml"), overrides)
    return str(caught.value).replace(f"{folder}/", "")


def test_only_the_source_is_required(tmp_path):
    study = load(write(tmp_path, ENV, "mine.yaml"))
    (trial,) = study.trials
    assert (study.experiment.name, trial.seed, trial.params) == ("mine", 0, {})
    assert (trial.experiment.algorithm, trial.experiment.stop.iterations) == ("PPO", 100)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_shipped_configs_load_under_their_files_names(path):
    assert load(path).experiment.name.replace("-", "_") == path.stem


def test_the_quick_start_in_configs_is_the_embedded_one():
    assert (ROOT / "configs/quickstart.yaml").read_text() == QUICKSTART.read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding):
    text = (
        "name: café\r\nalgorithm: appo\r\nmodel:\r\n"
        "env: {source: airnet, args: {a: 5e-5, b: 010, c: 2026-01-01, d: '1e3'}}\r\n"
        "training: {lr: 5e-5, train_batch_size: 400_000}\r\nstop: {env_steps: 1e6, time: 2h}\r\n"
    )
    (tmp_path / "x.yaml").write_bytes(text.encode(encoding))
    experiment = load(tmp_path / "x.yaml").experiment
    assert (experiment.name, experiment.algorithm) == ("café", "APPO")
    assert experiment.env.args == {"a": 0.00005, "b": 10, "c": "2026-01-01", "d": "1e3"}
    assert (experiment.training.lr, experiment.batch_size) == (0.00005, 400000)
    assert experiment.stop.given() == {"env_steps": 1000000, "time": 7200}


def test_a_quoted_number_is_a_number(tmp_path):
    assert load(write(tmp_path, ENV + "training: {lr: '0.003'}")).experiment.training.lr == 0.003


def test_a_policy_overrides_the_experiment_which_overrides_the_algorithm(tmp_path):
    text = """
preset: rllib
algorithm: APPO
training: {gamma: 0.9, lr: 0.1}
policies:
  a: &a {agents: "a_*", training: {gamma: 0.5, grad_clip: null}}
  b: {<<: *a, agents: [b, 7]}
  c: {agents: c}
"""
    experiment = load(write(tmp_path, ENV + text)).experiment
    b, c = (experiment.settings_of(name).training for name in "bc")
    assert (b.gamma, b.lr, b.grad_clip, b.num_epochs) == (0.5, 0.1, None, 1)
    assert (c.gamma, c.lr, c.grad_clip) == (0.9, 0.1, 40)
    assert experiment.blocks["b"].agents == ["b", "7"]


def test_extends_merges_deeply_and_paths_belong_to_their_file(tmp_path):
    (tmp_path / "base é").mkdir()
    base = """
env: {source: "env.py:E", args: {a: 1, b: 2}}
training: {lambda: 0.1}
search: {space: {training.lr: {grid: [1, 2]}}}
"""
    write(tmp_path / "base é", base, "base.yaml")
    child = """
extends: base é\\base.yaml
env: {args: {b: 3}}
model: {custom: "net.py:N"}
search: {space: {training.lr: {choice: [5]}}}
"""
    study = load(write(tmp_path, child), ["training.lambda_=0.2", "env.args.c=[1, x]"])
    (trial,) = study.trials
    assert trial.experiment.env.source == f"{tmp_path}/base é/env.py:E"
    assert trial.experiment.model.custom == f"{tmp_path}/net.py:N"
    assert trial.experiment.env.args == {"a": 1, "b": 3, "c": [1, "x"]}
    assert (trial.experiment.training.lr, trial.experiment.training.lambda_) == (5, 0.2)


def test_a_path_in_an_override_is_relative_to_the_working_directory(tmp_path):
    study = load(write(tmp_path, ENV), ["env.source=here.py:E"])
    assert study.experiment.env.source == f"{Path.cwd()}/here.py:E"


def test_every_seed_gets_every_point(tmp_path):
    search = {
        "space": {
            "training.lr": {"loguniform": [1e-5, 1e-3]},
            "model.use_lstm": {"grid": [True, False]},
        },
        "samples": 2,
    }
    settings = {"env": {"source": "airnet"}, "model": {"lstm_cell_size": 4}, "seeds": [1, 2]}
    trials = load(write(tmp_path, settings | {"search": search})).trials
    assert [trial.seed for trial in trials] == [1, 2] * 4
    assert [trial.params for trial in trials[::2]] == [trial.params for trial in trials[1::2]]
    assert [trial.experiment.model.rnn for trial in trials[::2]] == ["lstm", None] * 2
    rates = {trial.experiment.training.lr for trial in trials}
    assert len(rates) == 2
    assert all(1e-5 <= rate <= 1e-3 for rate in rates)


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("model: {use_lstm: true}", [], "lstm"),
        ("model: {use_lstm: true, rnn: LSTM}", [], "lstm"),
        ("model: {use_lstm: false, rnn: gru}", [], "gru"),
        ("model: {rnn: gru}", ["model.use_lstm=true"], "lstm"),
        ("model: {use_lstm: true}", ["model.use_lstm=false"], None),
        ("model: {rnn: gru}\npolicies: {p: {agents: a, model: {use_lstm: false}}}", [], None),
    ],
)
def test_use_lstm_is_read_as_rnn(tmp_path, text, overrides, expected):
    study = load(write(tmp_path, ENV + text), overrides)
    assert study.experiment.settings_of("p").model.rnn == expected
    assert "use_lstm" not in dump(study.resolved())


@pytest.mark.parametrize(
    ("searched", "overrides", "expected"),
    [
        ("model.use_lstm: {grid: [false, true]}", [], [None, "lstm"]),
        ("model.use_lstm: {grid: [false, true]}", ["model.rnn=gru"], ["gru"]),
        ("model.rnn: {grid: [null, gru]}", ["model.use_lstm=true"], ["lstm"]),
        ("", ["search.space.model.use_lstm={grid: [true]}"], ["lstm"]),
    ],
)
def test_a_search_of_use_lstm_is_one_of_rnn(tmp_path, searched, overrides, expected):
    trials = load(write(tmp_path, ENV + f"search: {{space: {{{searched}}}}}"), overrides).trials
    assert [trial.params for trial in trials] == [{"model.rnn": rnn} for rnn in expected]
    assert [trial.experiment.model.rnn for trial in trials] == expected


def test_a_search_of_the_users_own_use_lstm_is_left_alone(tmp_path):
    text = ENV + "search: {space: {env.args.model.use_lstm: {grid: [true]}}}"
    (trial,) = load(write(tmp_path, text)).trials
    assert trial.experiment.env.args == {"model": {"use_lstm": True}}


def test_an_override_narrows_a_search_under_either_spelling(tmp_path):
    text = ENV + "search: {space: {training.lambda: {grid: [0.1, 0.2]}}}"
    (trial,) = load(write(tmp_path, text), ["training.lambda_=0.3"]).trials
    assert trial.experiment.training.lambda_ == 0.3


def test_an_override_inside_a_searched_block_is_refused(tmp_path):
    text = ENV + "search: {space: {model: {grid: [{init: normc}]}}}"
    assert "replaces the whole of model" in error_from(tmp_path, text, "model.rnn=gru")


def test_a_typed_file_with_every_block_is_not_taken_for_a_stored_one(tmp_path):
    text = ENV + (
        "name: a\nalgorithm: PPO\nframework: torch\npolicies: shared\nsampler: auto\nseeds: [0]\n"
        "stop: {iterations: 3}\ncheckpoint: {every: 1, keep: 1}\n"
        "search: {space: {algorithm: {grid: [PPO, APPO]}}}"
    )
    experiment = load(write(tmp_path, text)).experiment
    assert (experiment.preset, experiment.env.action_mask) == ("standard", "auto")


def test_all_problems_come_at_once_with_their_lines(tmp_path):
    text = (
        ENV
        + "training:\n  num_sgd_iter: 1\n  lerning_rate: 1\n  gamma: 2\nmodel: {use_lstmm: true}"
    )
    assert error_from(tmp_path, text).splitlines() == [
        "x.yaml:3: training.num_sgd_iter is not a setting.",
        "  Its home is training.num_epochs.",
        "x.yaml:4: training.lerning_rate is not a setting.",
        "  Did you mean training.lr?",
        "x.yaml:5: training.gamma is 2: must be a number from 0 to 1, or auto.",
        "x.yaml:6: model.use_lstmm is not a setting.",
        "  Did you mean model.rnn?",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("name: a\nname: b", "x.yaml:3: name is already set on line 2"),
        ("training:\n\tlr: 1", "x.yaml:3: this is not valid YAML: it has a tab"),
        ("name:\xa0a\nseeds: [1]", "no-break space"),
        ("training:\n\xa0\xa0lr: 1", "x.yaml:3: it has a no-break space"),
        ("evaluation: {args: {speed:\xa03}}", "x.yaml:2: it has a no-break space"),
        ("evaluation: {args: {speed: 3\xa0}}", "x.yaml:2: it has a no-break space"),
        ("training:\n  gamma: 0,9", "decimal point and no comma"),
        ("training: {gamma: 0,9}", "decimal point and no comma"),
        ("training: {num_epochs: true}", "num_epochs is True: must be a number"),
        ("training: {lr: .nan}", "training.lr is nan"),
        ("training: {lr: [[5, 1], [9, 0]]}", "steps rise from 0"),
        ("training: {lambda: 1, lambda_: 1}", "Its home is training.lambda_"),
        ("name: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("extends: x.yaml", "makes a loop"),
        ("extends: none.yaml", "none.yaml: cannot read it"),
        ("a: &a [*a]", "nests deeper"),
        ("lr: 1", "Its home is training.lr"),
        ("policies: each", "must be shared, per_agent or a block"),
        ("policies: {a: {agent: x}}", "policies.a.agent is not a setting.\n  Did you mean agents?"),
        ("policies: {a: {agents: x, gamma: 1}}", "Its home is policies.a.training.gamma"),
        ("policies: {a: {agents: x, training: {train_batch_size: 9}}}", "all policies share"),
        ("policies: {a: {agents: x, trainable: false}}", "nothing would learn"),
        ("policies: {a/b: {agents: x}}", "letters, digits"),
        ("training: {tau: 0.5}", "x.yaml:2: training.tau would be ignored: only APPO reads it"),
        ("algorithm: APPO\ntraining: {lambda: 0.5, gamma: 0.9}", "only PPO reads it"),
        ("algorithm: APPO\ntraining: {kl_coeff: 0.5}", "needs training.use_kl_loss"),
        ("training: {anchor_iterations: 3}", "needs training.anchor_coeff"),
        ("training: {anchor_iterations: 5, gamma: 0.9}", "needs training.anchor_coeff"),
        ("model: {lstm_use_prev_action: true}", "needs model.rnn"),
        ("framework: torch\nmodel: {custom: 'a:B', use_lstm: true}", "cannot wrap a custom"),
        ("rllib: {env_runners: {num_env_runners: 2}}", "Its home is resources.env_runners"),
        ("rllib: {learners: {num_learners: 2}}", "Its home is resources"),
        ("framework: tensorflow\nrllib: {training: {learner_connector: 'a:b'}}", "only with"),
        ("evaluation: {episodes: 3}", "set evaluation.every"),
        ("resources: {address: 'ray://x'}", "Ray Client (ray://) is not supported"),
        ("search: {scheduler: asha}", "has only one trial to compare"),
        ("search: {searcher: optuna}", "has nothing to vary"),
        ("search: {searcher: optuna, space: {training.lr: {grid: [1]}}}", "Write choice for grid"),
        ("search: {searcher: optuna, space: {training.gamma: {uniform: [0, 1.001]}}}", "is 1.001"),
        ("search: {scheduler: pbt, space: {model.use_lstm: {grid: [0, 1]}}}", "as PBT would"),
        ("search: {every: 2}", "set search.scheduler"),
        ("model: {critic: central, vf_share_layers: true}", "cannot share its layers"),
        ("model: {encoder: attention, custom: 'a:B'}", "only the built-in network"),
        ("model: {encoder: flat, attention_size: 4}", "needs model.encoder: attention"),
        ("policies: {a: {agents: a}, b: {agents: b, fixed: runs/x}}", "write init_from: RUN"),
        (
            "policies: {a: {agents: a}, b: {agents: b, fixed: random, model: {use_lstm: 1}}}",
            "no network",
        ),
        ("model: {use_lstm: maybe}", "x.yaml:2: model.rnn is 'maybe'"),
        ("format: 1", "format is not a setting"),
        (
            "search: {space: {model.rnn: {grid: [gru]}, model.use_lstm: {grid: [true]}}}",
            "x.yaml:2: search.space.model.use_lstm is searched as rnn too",
        ),
        ("format: 99", "has format 99, from a newer harness"),
        ("server: {port: 1}", "needs env.source: external"),
        ("rllib: {resources: {num_gpus: 1}}", "Its home is resources"),
        ("rllib: {env_runners: {num_gpus_per_env_runner: 1}}", "Its home is resources.gpus"),
        ("tracking: {wandb: {projet: x}}", "Did you mean project?"),
        ("search: {space: {training.lrr: {grid: [1]}}}", "x.yaml:2: training.lrr is not a setting"),
        ("search: {space: {training.gamma: {grid: [1, 2]}}}", "training.gamma is 2"),
        ("search: {space: {framework: {grid: [torch]}}}", "cannot vary"),
        ("search: {samples: 3}", "nothing random to draw"),
        ("search: {samples: 9999}", "makes 9,999 trials"),
    ],
)
def test_bad_settings_are_refused_by_name(tmp_path, text, expected):
    assert expected in error_from(tmp_path, ENV + text)


def test_problems_of_every_kind_come_together(tmp_path):
    text = "name: a\nname: b\ntraining: {lrr: 1, tau: 0.5}\nsearch: {space: {model.x: {grid: [1]}}}"
    lines = [line for line in error_from(tmp_path, ENV + text).splitlines() if line[0] != " "]
    assert lines == [
        "x.yaml:3: name is already set on line 2.",
        "x.yaml:4: training.lrr is not a setting.",
        "x.yaml:4: training.tau would be ignored: only APPO reads it.",
        "x.yaml:5: model.x is not a setting.",
    ]


def test_an_external_environment_refuses_what_it_cannot_do(tmp_path):
    text = error_from(tmp_path, "env: {source: external}\nseeds: [0, 1]\nevaluation: {every: 2}")
    for expected in ("observation_space is missing", "seeds cannot", "evaluation.every cannot"):
        assert expected in text


def test_overriding_a_searched_path_narrows_the_search(tmp_path):
    space = "{training.lr: {grid: [1, 2]}, training.gamma: {uniform: [0, 1]}}"
    path = write(tmp_path, ENV + f"search: {{samples: 2, space: {space}}}")
    trials = load(path, ["training.lr=3", "training.gamma=0.5"]).trials
    assert [trial.params for trial in trials] == [{"training.lr": 3, "training.gamma": 0.5}] * 2


def test_arguments_are_stored_as_they_were_written(tmp_path):
    study = load(write(tmp_path, "env: {source: x, args: {a: {1: .inf}, b: '1e5', c: null}}"))
    again = load(write(tmp_path, dump(study.resolved())))
    assert again.experiment.env.args == {"a": {1: float("inf")}, "b": "1e5", "c": None}


def test_a_problem_in_an_override_names_it(tmp_path):
    assert error_from(tmp_path, ENV, "training.gama=1").startswith(
        "--set training.gama=1: training.gama"
    )
    assert "path=value" in error_from(tmp_path, ENV, "training.gamma")


def test_aliases_that_explode_are_refused(tmp_path):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    assert "expands to over" in error_from(tmp_path, "\n".join(["a0: &a0 [1]", *levels]))


@pytest.mark.parametrize(
    ("written", "used"), [(None, "required"), ("auto", "required"), ("none", "none")]
)
def test_harness_gpu_replaces_auto_but_not_an_explicit_setting(
    tmp_path, monkeypatch, written, used
):
    monkeypatch.setenv("HARNESS_GPU", "required")
    text = ENV + (f"resources: {{gpu: {written}}}" if written else "")
    assert load(write(tmp_path, text)).experiment.resources.gpu == used


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_the_resolved_settings_mean_the_same(tmp_path, path):
    study = load(path)
    again = load(write(tmp_path, yaml.safe_dump(study.resolved()))).experiment
    assert "clip_param" in again.training.model_fields_set
    for policy in [None, *study.experiment.blocks]:
        ours, theirs = again.settings_of(policy), study.experiment.settings_of(policy)
        assert ours.training.model_dump() == theirs.training.model_dump()
        assert ours.model.model_dump() == theirs.model.model_dump()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("seeds: [" + "1," * 500_000 + "1]", "1,000,000 bytes at most"),
        ("- 12345678\n" * 800, "expected settings"),
        ("a: " + "[1, " * 200_000, "nest"),
        ("".join(f"key{n}: 1\n" for n in range(2000)), "There are more problems than these"),
    ],
    ids=["too long", "no block", "too deep", "many problems"],
)
def test_a_long_file_is_refused_briefly(tmp_path, text, expected):
    with pytest.raises(ConfigError, match=expected) as raised:
        load(write(tmp_path, text))
    assert len(str(raised.value).splitlines()) < 110


def test_times_and_dates_stay_text(tmp_path):
    text = "env: {source: airnet, args: {c: 1:30, d: 2026-01-01}}\n"
    assert load(write(tmp_path, text)).experiment.env.args == {"c": "1:30", "d": "2026-01-01"}


SAMPLES = "search: {samples: 1000, space: {training.lr: {uniform: [0.1, 0.2]}}}"


@pytest.mark.parametrize(
    ("args", "more", "error"),
    [
        (f"s: &s {'x' * 50_000}, l: [{'*s,' * 5000}]", "", "10,000,000 characters"),
        (f"? {'x' * 50_000} : [{'1,' * 5000}]", "", "10,000,000 characters"),
        ("a: &a [1, 2], ? [*a, *a] : 1", "", "a name must be text"),
        (f"m: {[1] * 10_000}", SAMPLES, "1,000 sets of 10,.* Move long lists"),
        ("", f"search: {{space: {{env.args{'.a' * 400}: {{grid: [1]}}}}}}", "32 levels"),
    ],
    ids=["long text", "long name", "list as a name", "samples", "long path"],
)
def test_a_small_file_that_stands_for_a_huge_one_is_refused(tmp_path, args, more, error):
    with pytest.raises(ConfigError, match=error):
        load(write(tmp_path, f"env: {{source: airnet, args: {{{args}}}}}\n{more}"))


def test_long_paths_and_long_chains_are_refused_in_a_short_line(tmp_path):
    with pytest.raises(ConfigError, match=r"^.{,120}over 32 levels\.$"):
        load(None, ["env.args" + ".a" * 2000 + "=1"])
    for number in range(40):
        write(tmp_path, {"extends": f"{number + 1}.yaml"}, f"{number}.yaml")
    with pytest.raises(ConfigError, match="over 32 files"):
        load(tmp_path / "0.yaml")


def test_trials_share_the_settings_that_they_do_not_vary(tmp_path):
    study = load(write(tmp_path, f"env: {{source: airnet, args: {{m: [1, 2]}}}}\n{SAMPLES}"))
    assert len({id(trial.experiment.env.args["m"]) for trial in study.trials}) == 1
    assert len({trial.experiment.training.lr for trial in study.trials}) == 1000
