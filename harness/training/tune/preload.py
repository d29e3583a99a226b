"""What a private Ray imports once, so that no trial's new process has to."""

from harness.checks.prepare import Prepared


def modules_for(prepared: Prepared) -> list[str]:
    framework = prepared.study.experiment.framework
    paths = [spec.paths for spec in prepared.specs.values()]
    wanted = {
        "harness.training.tune.tuner": True,
        "onnxruntime": any(each.stacks for each in paths),
        f"harness.backends.{framework}.backend": any(each.needs_framework for each in paths),
        f"harness.rllib.{framework}.algorithm": any(each.needs_rllib for each in paths),
    }
    return [module for module, is_wanted in wanted.items() if is_wanted]
