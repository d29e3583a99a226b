"""Trains vmas's navigation with harness and with BenchMARL's IPPO, on the same settings.

Usage: navigation.py [SEED...], in .venv-torch, after `scripts/setup peers`. A return is an agent's,
as BenchMARL reports it, over the episodes of the last three iterations.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

ROOT = Path(__file__).resolve().parents[2]
AGENTS, WORLDS, STEPS, ITERATIONS = 3, 120, 100, 20
EPOCHS, MINIBATCHES, LEARNING_RATE, HIDDEN = 4, 8, 1e-3, [64, 64]
BATCH = WORLDS * STEPS


def with_harness(seed: int, folder: str) -> tuple[list[float], float]:
    import harness

    training = {"train_batch_size": BATCH, "num_epochs": EPOCHS, "num_minibatches": MINIBATCHES}
    training |= {"lr": LEARNING_RATE, "gamma": 0.99, "lambda": 0.9, "clip_param": 0.2}
    training |= {"grad_clip": 5, "use_kl_loss": False, "vf_clip_param": None}
    overrides = [
        *("preset=rllib", "resources.gpu=none", f"seeds=[{seed}]", "evaluation.final_episodes=0"),
        *(f"training={json.dumps(training)}", f"model.fcnet_hiddens={HIDDEN}"),
        f"stop={{iterations: {ITERATIONS}, env_steps: null}}",
    ]
    harness.train(ROOT / "configs/vmas_navigation.yaml", overrides=overrides, out=f"{folder}/run")
    lines = Path(folder, "run/tune/trial_000/result.json").read_text().splitlines()
    rows = list(map(json.loads, lines))
    return [row["return_mean"] / AGENTS for row in rows], rows[-1]["seconds"]["total"]


def with_benchmarl(seed: int, folder: str) -> tuple[list[float], float]:
    from benchmarl.algorithms import IppoConfig
    from benchmarl.environments import VmasTask
    from benchmarl.experiment import Experiment, ExperimentConfig
    from benchmarl.experiment.callback import Callback
    from benchmarl.models import MlpConfig

    returns = []

    class Recorder(Callback):
        def on_batch_collected(self, batch):
            returns.append(experiment.mean_return)

    config, model = ExperimentConfig.get_from_yaml(), MlpConfig.get_from_yaml()
    config.lr, config.max_n_frames, model.num_cells = LEARNING_RATE, ITERATIONS * BATCH, HIDDEN
    config.on_policy_collected_frames_per_batch, config.on_policy_n_envs_per_worker = BATCH, WORLDS
    config.on_policy_n_minibatch_iters = EPOCHS
    config.on_policy_minibatch_size = BATCH // MINIBATCHES
    config.evaluation = config.render = config.create_json = False
    config.loggers, config.save_folder = [], folder
    task, algorithm = VmasTask.NAVIGATION.get_from_yaml(), IppoConfig.get_from_yaml()
    experiment = Experiment(task, algorithm, model, seed, config)
    experiment.callbacks.append(Recorder())  # It would pickle one that it was built with.
    started = time.perf_counter()
    experiment.run()
    return returns, time.perf_counter() - started


def main(seeds: list[str]) -> None:
    print("| Trainer | Seed | First return | At half time | Last | Seconds |\n" + "|---" * 6 + "|")
    for seed in seeds or ["0", "1", "2"]:
        for name, venv in (("harness", "torch"), ("benchmarl", "peers")):
            command = [ROOT / f".venv-{venv}/bin/python", __file__, name, seed]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
            returns, seconds = json.loads(done.stdout.splitlines()[-1])
            half = len(returns) // 2
            means = returns[0], fmean(returns[half - 3 : half]), fmean(returns[-3:])
            cells = name, seed, *(f"{each:.2f}" for each in means), f"{seconds:.0f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    trainers = {"harness": with_harness, "benchmarl": with_benchmarl}
    if sys.argv[1:] and sys.argv[1] in trainers:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(trainers[sys.argv[1]](int(sys.argv[2]), scratch)))
    else:
        main(sys.argv[1:])
