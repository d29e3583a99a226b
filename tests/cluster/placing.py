"""A program: makes a real Ray place a sweep's bundles on a given number of declared GPUs.

Usage: placing.py GPUS. Prints JSON: for each sweep, which trials were placed, the GPUs that a
learner and a runner saw, and whether one more trial than planned was left waiting.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from harness.cluster import local
from tests.plan.test_plan import plan_for


def main(gpus):
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    def visible(group, bundle, share):
        task = ray.remote(lambda: os.environ.get("CUDA_VISIBLE_DEVICES"))
        strategy = PlacementGroupSchedulingStrategy(group, bundle)
        return task.options(num_gpus=share, scheduling_strategy=strategy).remote()

    sizes = {"cores": 6 * gpus, "gpus": gpus, "trials": 30, "memory": 999, "shared": 0.25}
    report = []
    with tempfile.TemporaryDirectory() as logs, local.private_ray(plan_for(**sizes), Path(logs)):
        for share in (0.6, 1 / 3):
            plan = plan_for(**sizes, resources={"gpus_per_trial": share, "env_runners": 1})
            trial = plan.trials["0"]
            groups = [
                ray.util.placement_group(trial.bundles()) for _ in range(plan.concurrent_trials)
            ]
            placed = [group.wait(30) for group in groups]
            groups.append(ray.util.placement_group([{"GPU": trial.gpus}]))
            seen = ray.get(
                [visible(groups[0], 0, trial.gpus), visible(groups[0], 1, 0)], timeout=99
            )
            report.append({"placed": placed, "one_more": groups[-1].wait(1), "seen": seen})
            for group in reversed(groups):
                ray.util.remove_placement_group(group)
    print(json.dumps(report))


if __name__ == "__main__":
    # Ray would start an idle worker for each declared core.
    os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
    main(int(sys.argv[1]))
