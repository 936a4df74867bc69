"""The paper's experiments on their full schedules, which need a GPU. A rerun resumes.

DATA holds mnist/, affnist/, cifar10/ and smallnorb/, each with its official files. Experiments
whose folder is missing are left out.
"""

import argparse
import logging
from pathlib import Path
from typing import Any, NamedTuple

import lvqexport
import lvqtrain
from benchmarks.tables import print_table
from lvqserve import Classifier
from lvqserve.evaluation import evaluate

RECIPES = Path(__file__).parents[1] / "training/recipes/paper"


class Experiment(NamedTuple):
    title: str
    recipe: str
    trained_on: str
    tested_on: str
    published: str
    angle: str = ""
    """Train on its familiar third, and test on the rest."""


EXPERIMENTS = (
    Experiment("MNIST", "mnist", "mnist", "mnist", "0.28 (0.30 at the last epoch)"),
    Experiment("affNIST, not trained on", "mnist", "mnist", "affnist", "2.4"),
    Experiment("CapsNet on MNIST", "capsnet", "mnist", "mnist", "0.25 (Sabour et al.)"),
    Experiment("CIFAR-10", "cifar10", "cifar10", "cifar10", "9.5 (9.7 at the last epoch)"),
    Experiment("smallNORB", "smallnorb", "smallnorb", "smallnorb", "5.6; corrected to 2.8"),
    Experiment(
        "Novel azimuths", "smallnorb", "smallnorb", "smallnorb", "10.8; corrected to 13", "azimuth"
    ),
    Experiment(
        "Novel elevations",
        "smallnorb",
        "smallnorb",
        "smallnorb",
        "15.4; corrected to 15.1",
        "elevation",
    ),
)


def run(experiment: Experiment, data: Path, runs: Path, minutes: float | None) -> list[str]:
    title, recipe, trained_on, tested_on, published, angle = experiment
    familiar: Any = f"familiar-{angle}" if angle else None
    novel: Any = f"novel-{angle}" if angle else None
    folder = runs / "-".join(filter(None, ("paper", recipe, angle)))
    options: dict[str, Any] = {"resume": True, "minutes": minutes, "viewpoints": familiar}
    state = lvqtrain.train(data / trained_on, folder, config=RECIPES / f"{recipe}.toml", **options)
    lvqexport.export(folder, model := folder.with_suffix(".onnx"))
    result = evaluate(
        Classifier(model), data / tested_on, resize=tested_on == trained_on, viewpoints=novel
    )
    budget = f"{len(state.history)} epochs, {state.seconds / 60:.0f} minutes"
    return [title, f"{100 * result.error_rate:.2f}", budget, published]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where models are kept")
    parser.add_argument("--minutes", type=float, help="squeeze each schedule into this time")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    rows = [
        run(experiment, arguments.data, arguments.runs, arguments.minutes)
        for experiment in EXPERIMENTS
        if all(
            (arguments.data / name).exists()
            for name in (experiment.trained_on, experiment.tested_on)
        )
    ]
    print_table("Test error in percent", ["", "ours", "budget", "published"], rows)


if __name__ == "__main__":
    main()
