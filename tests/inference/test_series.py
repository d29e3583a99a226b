import json

from tests.backends.support import settings
from tests.support import case, harness


def test_players_get_the_same_episodes_from_a_series_that_the_module_keeps(build, save):
    baselines = {"rule": case("judged.py:never")}
    (trainer := build(settings("misread.py:DaysInModule") | {"baselines": baselines})).step()
    shown = harness("evaluate", run := save(trainer), "--json", "--set=evaluation.final_episodes=4")
    scores = json.loads(shown.stdout)
    assert (
        scores["returns"] == scores["random"]["returns"] == scores["baselines"]["rule"]["returns"]
    )
    final = json.loads((run / "summary.json").read_text())["trials"][0]["final"]
    assert final["score"] == final["baselines"]["rule"]["score"]
