"""Environments as people write them give the right episodes, or a message with the fix."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from harness import ConfigError, TrialError, check, evaluate, export, load_policy
from harness.envs import Repeated
from harness.envs.vector.agent_memory import FrameHistory
from harness.envs.vector.episode_stats import EpisodeStats
from harness.envs.vector.timestep import FIRST, NEXT, TERMINATED, TimeSteps
from harness.inference import export as exporting
from harness.inference import run_policy
from harness.probing.probe import probe_env
from harness.spaces.observations import FrameStack, ObservationCodec
from tests.backends.support import sample, scrambled, settings, train_until
from tests.support import case, experiment, warned, write

APART = {"policies": {"a": {"agents": "a_*"}, "b": {"agents": "b_*"}}}


def quirk(name, args=None, **env):
    config = settings(f"quirks.py:{name}", args=args)
    config["env"] |= env
    return config


def checked(tmp_path, config):
    return check(write(tmp_path, config | {"preset": "rllib"}), overrides=["resources.gpu=none"])


def readers(save, trainer, tmp_path):
    run = save(trainer)
    export(run, out := tmp_path / "export")
    return load_policy(run), load_policy(out), run_policy.Policy(out)


@pytest.mark.parametrize(("leaves", "total"), [(5, 10), (2, 7)])
def test_an_episode_ends_when_every_agent_is_flagged_done(build, leaves, total):
    result = build(quirk("Chase", {"prisoner_leaves": leaves})).step().row()
    assert (result["episode_len_mean"], result["return_mean"]) == (5, total)


def test_a_run_that_keeps_collecting_no_rows_fails(build):
    trainer = build(quirk("NeverOver"))
    said = [warned(trainer.step().row(), "gave no trainable policy a row")[:10] for _ in range(5)]
    assert said == ["", *(f"The last {n}" for n in range(1, 5))]
    with pytest.raises(TrialError, match=r"No trainable policy has had a row .* 600 steps"):
        trainer.step()


@pytest.mark.parametrize("name", ["Env", "wrapped_old_gym"])
def test_a_class_called_env_and_a_wrapped_old_gym_env_train(build, name):
    assert build(quirk(name)).step().row()["return_mean"] == 2


def test_spaces_can_be_given_in_the_yaml(build):
    with pytest.raises(ConfigError, match=r"no observation space .* observation_space: \{"):
        probe_env(experiment(case("quirks.py:Orders")))
    config = quirk("Orders", observation_space={"discrete": 4}, action_space={"discrete": 2})
    config["policies"] = {
        "boss": {"agents": "boss", "action_space": {"discrete": 4}},
        "worker": {"agents": "worker_*"},
    }
    trainer = build(config)
    assert trainer.step().row()["return_mean"] == 2
    assert {n: p.actions.logits for n, p in trainer.spec.layout.policies.items()} == {
        "boss": 4,
        "worker": 2,
    }


def test_one_policy_acts_within_each_agents_own_bounds(build, save, tmp_path):
    trainer = build(quirk("District"))
    assert trainer.step().row()["return_mean"] == 2
    # Both see a 1, which the enclosing bounds of 0 and 4 scale alike.
    assert np.unique(sample(trainer)["shared"].columns["obs"]) == [-0.5]
    for policy in readers(save, trainer, tmp_path):
        actions = policy.act(dict.fromkeys(("house", "shop"), np.ones(1)))
        assert (actions["shop"] - 2.5) / 0.5 == pytest.approx(actions["house"] / 0.8, abs=1e-5)
        with pytest.raises((ConfigError, ValueError), match=r"school was not seen .* not known"):
            policy.act({"school": np.ones(1)})


def test_evaluation_with_fewer_agents_keeps_the_scale_of_training(build, save):
    run = save(scrambled(build(quirk("District"))))
    alone = evaluate(run, episodes=1, overrides=["env.args.has_shop=false"])
    assert alone["info"] == pytest.approx(evaluate(run, episodes=1)["info"])
    assert alone["warnings"] == []


def test_wrappers_apply_in_order_and_are_code_of_the_run(build):
    scaled = case("quirks.py:Scaled")
    wrappers = [{"source": scaled, "args": {"plus": 1}}, {"source": scaled, "args": {"by": 3}}]
    config = settings("levels.py:Levels")
    config["env"]["wrappers"] = [*wrappers, "gymnasium.wrappers:FlattenObservation"]
    trainer = build(config)
    assert trainer.step().row()["return_mean"] == (1 + 1) * 3
    assert trainer.spec.layout.policies["shared"].observations.space.shape == (2,)
    assert scaled in trainer.study.references()


@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [
        ("gymnasium.wrappers:FlatenObservation", "env.wrappers.0: .* FlattenObservation"),
        ({"source": "gymnasium.wrappers:TimeLimit"}, "(?s)env.wrappers.0: .*max_episode_steps"),
        (case("quirks.py:as_vector"), "makes a vector environment"),
        ("builtins:repr", "not an environment"),
        ({"args": {}}, "env.wrappers.0.source is missing.*supersuit"),
    ],
)
def test_a_faulty_wrapper_is_named(tmp_path, wrapper, expected):
    with pytest.raises(ConfigError, match=expected):
        checked(tmp_path, quirk("Repeat", wrappers=[wrapper]))


def test_what_no_checkpoint_holds_of_the_wrappers_is_warned_of(build, save, tmp_path):
    trainer = build(quirk("Dice", wrappers=["gymnasium.wrappers:NormalizeReward"]))
    assert "training.normalize_rewards" in trainer.spec.layout.refusals[0]
    (warning,) = export(save(trainer), tmp_path / "export")["warnings"]
    assert warning.endswith("yourself: gymnasium.wrappers:NormalizeReward.")


def test_frames_stack_by_field_and_an_image_by_channel():
    space = Dict(
        action_mask=Box(0, 1, (2,)),
        camera=Box(0, 255, (3, 8, 9), np.uint8),
        kind=Discrete(3),
        peers=Repeated(Box(-1, 1, (1,)), 2),
        speed=Box(0, 5, (2,)),
    )
    space.seed(0)
    old, new = space.sample(), space.sample()
    stack = FrameStack(codec := ObservationCodec(space), 2, "action_mask")
    expected = {
        "action_mask": new["action_mask"],
        "camera": np.concatenate([old["camera"], new["camera"]]).transpose(1, 2, 0),
        "kind": (old["kind"], new["kind"]),
        "peers": (new["peers"], old["peers"]),
        "speed": np.concatenate([old["speed"], new["speed"]]),
    }
    assert [image.shape for image in stack.stacked.images] == [(8, 9, 6)]
    rows = stack.join(codec.encode([old, new], str)[None])
    np.testing.assert_array_equal(rows, stack.stacked.encode([expected], str))


def test_an_agent_that_takes_over_a_slot_starts_its_own_stack():
    stack = FrameStack(ObservationCodec(Box(-np.inf, np.inf, (1,))), 3, "mask")
    history = FrameHistory(stack, np.ones(1, bool), np.float32)

    def rows(*steps):
        types, values = map(np.array, zip(*steps, strict=True))
        timesteps = TimeSteps(0 * types, 0 * types, types, 0 * types, values[:, None])
        return history.add(timesteps, timesteps.observations).tolist()

    assert rows((FIRST, 1.0)) == [[1, 1, 1]]
    assert rows((NEXT, 2.0)) == [[1, 1, 2]]
    assert rows((TERMINATED, 3.0), (FIRST, 7.0)) == [[1, 2, 3], [7, 7, 7]]
    assert rows((NEXT, 8.0)) == [[7, 7, 8]]


def test_a_frame_stack_remembers_in_training_and_in_every_reader(build, save, tmp_path):
    trainer = build(quirk("Blink", frame_stack=2, normalize=True), envs_per_runner=3)
    train_until(trainer, 0.95)
    for policy in readers(save, trainer, tmp_path):
        for cue in (0, 1):
            policy.reset()
            policy.act({"agent": {"cue": cue, "clock": [0]}})
            assert policy.act({"agent": {"cue": 2, "clock": [1]}}) == {"agent": cue}
    assert evaluate(tmp_path / "run")["return_mean"] == 1


@pytest.mark.parametrize("in_info", [False, True])
def test_a_mask_is_applied_however_late_it_comes(build, in_info):
    trainer = build(quirk("Late", {"joins": 150, "in_info": in_info}) | APART)
    assert trainer.step().row()["info"] == {}
    result = trainer.step().row()
    assert result["info"] == {"illegal": 0}
    assert result["policies"]["b"]["entropy"] == 0
    assert not warned(result, "is not applied")


@pytest.mark.parametrize("wrapper", ["halved", "mirrored"])
def test_an_export_is_refused_if_its_policy_would_act_wrongly_without_a_wrapper(
    build, save, tmp_path, wrapper
):
    run = save(build(quirk("Repeat", {"high": 1}, wrappers=[case(f"misread.py:{wrapper}")])))
    with pytest.raises(ConfigError, match=f"Pass --without-wrappers.*: misread.py:{wrapper}"):
        export(run, out := tmp_path / "export")
    assert (
        "Apply them" in exporting.export(run, out, None, None, without_wrappers=True)["warnings"][0]
    )


def test_a_late_mask_of_the_wrong_shape_is_an_error(build):
    config = quirk("Late", {"in_info": True, "mask": [1, 0]}) | APART
    with pytest.raises(TrialError, match=r"Agent b_.*action_mask is .* needs"):
        build(config).step()


@pytest.mark.parametrize("key", ["avail_actions", "player.action_mask", "rules.legal"])
def test_a_mask_is_found_by_its_key_and_binds_the_check_too(build, save, tmp_path, key):
    trainer = build(quirk("Cards", action_mask=key))
    assert trainer.step().row()["return_mean"] == 1
    legal = [0, 1, 0, 0]
    seen = {"agent": {"avail_actions": legal, "player": {"action_mask": legal}}}
    for policy in readers(save, trainer, tmp_path):
        assert policy.act(seen, infos={"agent": {"rules": {"legal": legal}}}) == {"agent": 1}


@pytest.fixture
def short_search(monkeypatch):
    monkeypatch.setattr("harness.probing.masks.SEARCH_STEPS", 1000)


@pytest.mark.usefixtures("short_search")
def test_a_mask_that_is_asked_for_must_be_found(tmp_path):
    hint = "avail_actions and player.action_mask and rules.legal look like one. To apply it, write"
    with pytest.raises(ConfigError, match=f"random play found no available .* {hint}"):
        checked(tmp_path, quirk("Cards", {"is_strict": False}, action_mask="available"))
    with pytest.raises(ConfigError, match="found no legal"):
        checked(
            tmp_path, {"env": {"source": "airnet", "args": {"aircraft": 1}, "action_mask": "legal"}}
        )
    with pytest.raises(ConfigError, match="no action is discrete"):
        checked(tmp_path, quirk("District", action_mask=True))
    late = quirk("Late", {"joins": 900, "in_info": True}, action_mask=True) | APART
    assert checked(tmp_path, late)["policies"]["b"]["masked"]


@pytest.mark.usefixtures("short_search")
def test_a_stored_run_that_asked_for_masks_and_had_none_still_opens(build, save):
    run = save(build(quirk("Env", action_mask=True)))
    assert "found no action_mask" in evaluate(run, episodes=1)["warnings"][0]


@pytest.mark.parametrize("high", [1e4, 1e8])
def test_wide_bounds_are_learned_through_with_normalize_and_warned_of_without(
    build, tmp_path, high
):
    train_until(build(config := quirk("Repeat", {"high": high}, normalize=True)), 0.95)
    assert checked(tmp_path, config)["warnings"] == []
    (warning,) = checked(tmp_path, quirk("Repeat", {"high": high}))["warnings"]
    assert f"bounds 0 and {high:g}" in warning and "env.normalize: true" in warning


@pytest.mark.parametrize("is_drawn", [True, False])
def test_a_picture_that_never_changes_is_warned_of(tmp_path, is_drawn):
    warnings = checked(tmp_path, settings("tasks.py:Smudge", args={"is_drawn": is_drawn}))[
        "warnings"
    ]
    assert any("no pixel" in each and "render_mode" in each for each in warnings) != is_drawn


def test_wide_bounds_round_a_value_that_is_drawn_once_an_episode_are_warned_of(tmp_path):
    assert "between 0 and 1" in checked(tmp_path, quirk("Repeat", {"ends": False}))["warnings"][0]


def test_stored_settings_that_scale_wide_bounds_keep_doing_so_and_are_warned_of(tmp_path):
    config = {"format": 4} | quirk("Repeat", {"high": 1e8}, normalize=True, scale_bounds="always")
    assert "Train from new weights" in checked(tmp_path, config)["warnings"][0]


@pytest.mark.parametrize(
    ("name", "symptom"),
    [
        ("Junction", "episode lengths"),
        ("NoisyJunction", "observations"),
        ("Licensed", "already loaded"),
    ],
)
def test_copies_that_disturb_each_other_get_a_process_each(tmp_path, name, symptom):
    config = quirk(name) | {"training": {"train_batch_size": 800}, "resources": {"env_runners": 0}}
    description = checked(tmp_path, config)
    assert description["plan"]["trials"]["trial_000"]["envs_per_runner"] == 1
    assert symptom in description["warnings"][0]
    config["resources"]["envs_per_runner"] = 2
    with pytest.raises(ConfigError, match=r"Remove resources\.envs_per_runner"):
        checked(tmp_path, config)


@pytest.mark.parametrize("is_global", [True, False])
def test_copies_that_are_only_random_are_not_blamed(tmp_path, is_global):
    config = quirk("Dice", {"is_global": is_global}) | {"training": {"train_batch_size": 800}}
    assert checked(tmp_path, config)["warnings"] == []


def test_evaluation_takes_turns_with_a_simulator_that_cannot_share(build):
    config = quirk("Licensed", one_per_process=True) | {"evaluation": {"every": 2, "episodes": 2}}
    config["training"]["train_batch_size"] = 50
    trainer = build(config)
    results = [trainer.step().row() for _ in range(4)]
    assert [each["episodes"] for each in results] == [2, 5, 7, 10]
    assert results[3]["return_mean"] == results[3]["evaluation"]["return_mean"] == 20


def test_no_two_live_copies_have_the_same_indices(build):
    result = (
        build(quirk("Listening") | {"evaluation": {"every": 1}}, envs_per_runner=4).step().row()
    )
    assert result["evaluation"]["return_mean"] == 1 and "faults" not in result


def test_nested_numbers_are_reported_and_do_not_crowd_out_the_others():
    stats = EpisodeStats()
    stats.infos.add(
        {"by_agent": {f"a{n}": {"x": n} for n in range(1001)}, "hits": np.array([2])}, False
    )
    means = stats.infos.means()
    assert (means["by_agent/a7/x"], means["hits"], len(means)) == (7, 2, 1001)
