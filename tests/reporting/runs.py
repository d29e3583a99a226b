"""Run directories with made-up results, for what needs more of them than training could give."""

from html.parser import HTMLParser

from harness import config
from harness.runs import atomic
from harness.runs.directory import RunDirectory
from harness.runs.summary import Summary, TrialSummary
from tests.support import write


def row(iteration, score, **more):
    learner = {"entropy": 1 / iteration, "approx_kl": 0.01, "vf_loss": 2.0, "vf_explained_var": 0.5}
    return {
        "iterations": iteration,
        "env_steps": 10 * iteration,
        "return_mean": score,
        "score": score,
        "episode_len_mean": 5.0,
        "info": {"cost": 100 - score},
        "policies": {name: {"return_mean": iteration, **learner} for name in ("a", "<i>")},
        "seconds": {"sampling": 9, "learning": 1, "environment": 8, "total": 10 * iteration},
        "gpu": {"utilisation": 6, "memory_mib": 1200},
    } | more


def make_run(folder, name, scores, status="finished", over="env.args.x", iterations=2, **settings):
    """A sweep over one setting, with a final score for each of its values and each seed."""
    folder.mkdir(parents=True, exist_ok=True)
    seeds = list(range(len(next(iter(scores.values())))))
    settings = {"env": {"source": "airnet"}, "seeds": seeds, "name": name} | settings
    settings["search"] = {"space": {over: {"grid": list(scores)}}}
    study, run = config.load(write(folder, settings)), RunDirectory.create(name, folder / "run")
    run.write_experiment(study.resolved(), {})
    summary = Summary.of(study.experiment)
    summary.status = status
    for trial in study.trials:
        score = scores[trial.params[over]][trial.seed]
        entry = TrialSummary(trial.id, trial.params, trial.seed, "columnar", status, score=score)
        entry.iterations, entry.env_steps, entry.seconds = (n * iterations for n in (1, 10, 10))
        entry.stopped_early, entry.verdict = score == 99, "The GPU worked 6% of the time."
        entry.set_score_metric(study.experiment)
        summary.trials.append(entry)
        if score is not None:
            rows = (row(n, score * n / iterations) for n in range(1, iterations + 1))
            write_rows(run.path, rows, trial.id)
    run.write_json("summary.json", summary.to_json())
    return run.path


def write_rows(run, rows, trial="trial_000"):
    (folder := RunDirectory(run).trial(trial)).create()
    (folder.path / "result.json").write_bytes(b"".join(atomic.as_json(r, None) for r in rows))
    return folder


class Page(HTMLParser):
    """`text` is what is outside scripts and styles."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [v for k, v in attributes if k in ("src", "href") and v[:5] != "data:"]

    def handle_data(self, data):
        self.text += "" if self.cdata_elem in ("script", "style") else data
