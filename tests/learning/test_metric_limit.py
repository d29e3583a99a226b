from harness.envs.vector.info_sums import InfoSums
from harness.learning.metric_limit import MetricLimit
from harness.runs.result import Result
from tests.support import experiment


def test_ever_new_keys_end_and_crowd_out_no_key_that_is_named_or_recurs():
    limit, reported = MetricLimit(experiment(score="info/rare")), []
    for iteration in range(100):
        info = {f"map_{iteration}_{n}": 1 for n in range(20)}
        info |= {"late": 1} if iteration >= 50 else {}
        info |= {"rare": 1} if iteration == 70 else {}
        result = Result.model_construct(
            info=dict(info), evaluation={"info": dict(info)}, callbacks=dict(info)
        )
        limit.apply(result)
        reported.append((result.info, result.evaluation["info"], result.callbacks))
    sizes = [len(set().union(*section)) for section in zip(*reported, strict=True)]
    assert sizes == [202, 202, 201]
    assert reported[70] == ({"late": 1, "rare": 1}, {"late": 1, "rare": 1}, {"late": 1})
    assert "info/map_10_0 are not reported" in result.warnings[0]


def test_keys_that_a_callback_writes_anywhere_in_a_result_end_too():
    limit, keys = MetricLimit(experiment()), set()
    for iteration in range(100):
        new = {f"flow_{iteration}_{n}": 1 for n in range(20)}
        limit.apply(
            result := Result.model_construct(info={}, evaluation=None, mine=dict(new), **new)
        )
        keys |= {*result.model_extra, *(f"mine/{key}" for key in result.mine)}
    assert len(keys) == 400


def test_sums_keep_a_named_key_however_many_come_first_and_put_the_frequent_first():
    sums = InfoSums({"cost"})
    for step in range(5000):
        sums.add({f"map_{step}": 1} | ({"hits": 2} if step > 500 else {}), False)
    sums.add({"cost": 7}, True)
    (merged := InfoSums()).merge(sums)
    assert list(merged.means().items())[:2] == [("cost", 7), ("hits", 2)]
    assert len(merged.sums) == 1001
