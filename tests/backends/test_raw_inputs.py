"""Custom models get what they were written for, and `check` tries them."""

import pytest

from harness import ConfigError, check, export, load_policy
from harness.checks import code as code_checks
from harness.inference import run_policy
from harness.probing.probe import probe_env
from tests.backends.support import only_on, settings, train_until
from tests.support import case, experiment, write

EXAMPLES = "ray.rllib.examples"
MASKING = {
    "tensorflow": f"{EXAMPLES}._old_api_stack.models.action_mask_model:ActionMaskModel",
    "torch": f"{EXAMPLES}.rl_modules.classes.action_masking_rlm:ActionMaskingTorchRLModule",
}


def raw(source, custom, algorithm="PPO", **model):
    return settings(source, algorithm, model={"custom": custom, "custom_inputs": "raw"} | model)


def checked(tmp_path, framework, config, *overrides):
    file = write(tmp_path, config | {"framework": framework})
    return check(file, overrides=["resources.gpu=none", *overrides])


def correlated():
    config = raw(
        "", f"{EXAMPLES}.rl_modules.classes.autoregressive_actions_rlm:AutoregressiveActionsRLM"
    )
    config["env"]["source"] = f"{EXAMPLES}.envs.classes.correlated_actions_env:CorrelatedActionsEnv"
    return config


@pytest.mark.parametrize("sampler", ["columnar", "rllib"])
@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_rllibs_own_masking_model_masks_by_itself(build, framework, algorithm, sampler):
    config = raw("quirks.py:Doors", MASKING[framework], algorithm)
    config["env"]["action_mask"] = False
    trainer = build(config, sampler=sampler)
    assert [trainer.step().row()["return_mean"] for _ in range(2)] == [1, 1]


def test_a_model_with_encoded_inputs_gets_its_mask_as_flags(build, framework):
    only_on(framework, "tensorflow")
    config = settings("quirks.py:Doors", model={"custom": MASKING[framework]})
    config["env"]["action_mask"] = False
    assert build(config).step().row()["return_mean"] == 1


def test_check_fails_on_a_model_for_raw_inputs_and_names_the_setting(framework, tmp_path):
    only_on(framework, "torch")
    config = raw("quirks.py:Doors", MASKING[framework])
    assert checked(tmp_path, framework, config)["policies"]["shared"]["masked"]
    with pytest.raises(ConfigError, match=r"(?s)policy shared.* write model.custom_inputs: raw"):
        checked(tmp_path, framework, config, "model.custom_inputs=encoded")


def test_values_spaces_and_the_order_of_outputs_are_rllibs(build, save, framework, tmp_path):
    trainer = build(raw("quirks.py:Shelf", case(f"{framework}_code.py:ForShelf")))
    assert trainer.step().row()["info"] == pytest.approx({"dial": 7.5, "pick": 1}, abs=1e-3)
    export(run := save(trainer), out := tmp_path / "export")
    for policy in (load_policy(run), load_policy(out), run_policy.Policy(out)):
        dial, pick = policy.act({"agent": {"item": [5], "kind": 2, "weight": [10]}})["agent"]
        assert (dial[0], pick) == pytest.approx((6, 2))


def test_rllibs_autoregressive_module_learns(build, framework, tmp_path):
    only_on(framework, "torch")
    with pytest.raises(
        ConfigError, match=r"(?s)your frames.*action_space, gym.spaces.Tuple.*: raw"
    ):
        checked(tmp_path, framework, correlated(), "model.custom_inputs=encoded")
    config = correlated()
    config["training"] |= {"lr": 1e-3, "train_batch_size": 400, "num_epochs": 4}
    trainer = build(config, envs_per_runner=40)
    assert trainer.step().row()["return_mean"] < -0.6
    train_until(trainer, -0.55)


def test_an_lstm_round_a_raw_model_gets_the_previous_action_and_reward(build, framework):
    only_on(framework, "tensorflow")
    lstm = {"rnn": "lstm", "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
    trainer = build(
        raw("quirks.py:Blink", case("tensorflow_code.py:PassesOn"), lstm_cell_size=8, **lstm)
    )
    assert trainer.learners["shared"].network.models["weights"].variables()[0].shape == (
        3 + 1 + 2 + 1,
        4 * 8,
    )
    train_until(trainer, 0.9)


def test_check_runs_a_backward_pass(framework, tmp_path):
    model = {
        "custom": case(f"{framework}_code.py:FailsBackwards"),
        "custom_model_config": {"width": 4},
    }
    with pytest.raises(ConfigError, match=r"(?s)backward pass.*(inplace|gradient is NaN)"):
        checked(tmp_path, framework, settings("tasks.py:Recall", model=model))


def test_whole_numbers_are_not_rescaled_for_a_custom_model_unless_it_says_so():
    def refusals(name, **inputs):
        made = experiment(case(f"quirks.py:{name}"), model={"custom": "any.py:Model", **inputs})
        return code_checks.refusals(made, probe_env(made))

    assert "would get observation.item rescaled" in refusals("Shelf")[0]
    assert (
        refusals("Shelf", custom_inputs="raw") == refusals("Shelf", custom_inputs="encoded") == []
    )
    assert refusals("Blink") == []


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("env.normalize=true", "env.normalize changes the input"),
        ("env.agent_id=true", "env.agent_id changes the input"),
        ("model.custom=null", "custom_inputs would be ignored: it needs model.custom"),
    ],
)
def test_what_raw_inputs_cannot_be_combined_with(tmp_path, override, expected):
    with pytest.raises(ConfigError, match=expected):
        checked(tmp_path, "torch", raw("quirks.py:Doors", MASKING["torch"]), override)
