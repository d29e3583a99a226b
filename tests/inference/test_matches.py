"""`evaluate --against` and `tournament`, between players whose moves are known."""

import json

import pytest
from PIL import Image

import harness
from harness import ConfigError
from harness.runs import checkpoint
from harness.runs.directory import RunDirectory
from tests.backends.support import LSTM
from tests.games import TEAMS, always, game, script


@pytest.fixture
def player(build, save, tmp_path):
    """A stored run whose checkpoints, from iteration 0 on, each take one action."""

    def player(name, config, *actions):
        trainer = always(build(config), actions[0])
        run = save(trainer).rename(tmp_path / f"the {name}")
        for trainer.iteration, action in enumerate(actions[1:], 1):
            RunDirectory(run).trial("trial_000").save(always(trainer, action).snapshot(), "all")
        return str(run)

    return player


def rates(match):
    return [match[f"{outcome}_rate"] for outcome in ("win", "draw", "loss")]


@pytest.mark.parametrize("source", ["Higher", "HigherArrays"])
def test_each_kind_of_opponent_is_played_from_both_sides(player, tmp_path, source):
    run = player("ones", game(source, args={"rounds": 2}), 1)
    config = game(source, args={"rounds": 2}, model=LSTM) | {"policies": "per_agent"}
    config["env"] |= {"normalize": True, "frame_stack": 2}
    other = player("a@b", config, 0, 2)
    harness.export(other, tmp_path / "export", iteration=0)
    opponents = [script("one"), f"{other}@0", f"{other}@1", tmp_path / "export", "random"]
    *known, random = harness.evaluate(run, against=opponents, episodes=30)["matches"]
    assert list(map(rates, known)) == [[0, 1, 0], [1, 0, 0], [0, 0, 1], [1, 0, 0]]
    assert [each["opponent"] for each in known] == list(map(str, opponents[:4]))
    assert {side: each["return_mean"] for side, each in known[1]["sides"].items()} == {
        "blue_0": 2,
        "red_0": 2,
    }
    assert random["games"] == 60 and rates(random) == pytest.approx([1 / 3] * 3, abs=0.2)
    assert random["win_interval"][0] < random["win_rate"] < random["win_interval"][1]


def test_a_policy_that_trained_on_one_side_plays_the_other_if_its_spaces_fit(player):
    roles = {"a": {"agents": "blue_0"}, "b": {"agents": "red_0", "fixed": "random"}}
    scores = harness.evaluate(
        player("fits", game() | {"policies": roles}, 2), against=script("one")
    )
    assert [rates(each) for each in scores["matches"][0]["sides"].values()] == [[1, 0, 0]] * 2
    assert "was not trained as red_0. Its policy a plays there too" in scores["warnings"][0]

    run = player("unlike", game("Unlike") | {"policies": roles}, 2)
    scores = harness.evaluate(run, against=script("one"))
    assert list(scores["matches"][0]["sides"]) == ["blue_0"]
    assert "cannot play as red_0: its policy a observes Box" in scores["warnings"][0]
    with pytest.raises(ConfigError, match="both can take only the same side"):
        harness.evaluate(run, against=run)


def test_teams_come_from_self_play_or_the_options(player):
    plain = player("plain", game(args={"team": 2}), 2)
    with pytest.raises(ConfigError, match="--side"):
        harness.evaluate(plain, against="random")
    own = player("own", game(args={"team": 2}, sides=TEAMS), 2)
    for run, sides in ((plain, ["blue_0, blue_1", "red_*"]), (own, ())):
        (match,) = harness.evaluate(run, against=script("one"), sides=sides)["matches"]
        assert match["return_mean"] == 2 and match["games"] == 40


def test_results_that_mean_less_than_they_seem_come_with_a_warning(player):
    run = player("run", game(args={"pays_both": True}), 1)
    other = player("other", game(args={"rounds": 2}), 1)
    warnings = harness.evaluate(run, against=["random", other])["warnings"]
    assert len(warnings) == 2 and "trained with other env.args" in warnings[0]
    assert "not zero-sum" in warnings[1]


def test_an_evaluation_with_no_opponent_says_that_it_shows_nothing(player):
    for name, config in {"plain": game(), "self-play": game(pool=1)}.items():
        assert "Add --against random" in harness.evaluate(player(name, config, 1))["warnings"][0]


def test_a_game_that_repeats_itself_is_pointed_out(build, save):
    run = save(build(game() | {"env": {"source": "pettingzoo.classic.tictactoe_v3"}}))
    assert "the same game 20 times" in harness.evaluate(run, against=run)["warnings"][0]
    sampling = harness.evaluate(run, against=run, explore=True)
    assert sampling["warnings"] == [] and sampling == harness.evaluate(
        run, against=run, explore=True
    )


def test_a_video_has_only_the_first_game(build, save, tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    run = save(build(game() | {"env": {"source": "pettingzoo.classic.tictactoe_v3"}}))
    harness.evaluate(run, against=["random", run], video=tmp_path / "a.gif", episodes=3)
    with Image.open(tmp_path / "a.gif") as video:
        assert 5 <= video.n_frames <= 9


def test_a_tournament_rates_a_runs_checkpoints_in_their_order_of_strength(player):
    run = player("run", game(), 1, 2, 0)
    results = harness.tournament(run)
    order = [each["player"] for each in results["ratings"]]
    assert order[0] == f"{run}@1" and order[-1] == f"{run}@2" and len(results["matches"]) == 6
    assert results["ratings"][order.index("random")]["interval"] == [0, 0]
    assert results["points"][0][-1] == 1 and results["points"][-1][0] == 0
    assert results["cycles"] == [] and len(harness.tournament(f"{run}@0")["ratings"]) == 2


def test_a_tournament_reads_each_checkpoint_a_few_times_however_many_there_are(player, monkeypatch):
    run, read, folders = player("run", game(), *[0, 1, 2] * 3), checkpoint.read, []
    monkeypatch.setattr(checkpoint, "read", lambda path: folders.append(path) or read(path))
    harness.tournament(run, episodes=1)
    assert len(set(folders)) == 9 and len(folders) <= 6 * 9


def test_the_commands_show_a_cycle_and_print_json(cli, player):
    run = player("run", game("RockPaperScissors"), 0, 1)
    shown = cli("tournament", f"{run}@all", script("two"), "--episodes", 10)
    assert f"{run}@0 beats {script('two')}, which beats {run}@1, which beats" in shown.stdout
    assert "Match 6 of 6" in shown.stderr
    printed = cli("evaluate", f"{run}@1", "--against", script("zero"), "--json")
    assert rates(json.loads(printed.stdout)["matches"][0]) == [1, 0, 0]


def test_players_that_cannot_play_are_refused(player):
    run = player("run", game(), 0)
    unlike = player("unlike", game() | {"env": {"source": "CartPole-v1"}}, 0)
    for arguments, error in [
        ({"against": "rnadom"}, "There is no run 'rnadom'. A player is RUN"),
        ({"against": f"{run}@9"}, "No checkpoint of iteration 9"),
        ({"against": "absent.py:f"}, "there is no file"),
        ({"against": script("seven")}, "gave 7 for agent"),
        ({"against": unlike}, "cannot play as blue_0"),
        ({"against": "random", "sides": ["*"]}, "two different sides"),
        ({"against": "random", "overrides": ["policies.a.fixed=random"]}, "would be ignored"),
        ({"sides": TEAMS}, "it needs --against"),
    ]:
        with pytest.raises(ConfigError, match=error):
            harness.evaluate(run, **arguments)
    with pytest.raises(ConfigError, match="needs a run among its players"):
        harness.tournament(script("one"), script("two"))
