"""From a run folder to one calibrated ONNX file."""

import logging
import os
from pathlib import Path

from lvqexport import parity
from lvqexport.network import build_graph
from lvqserve.calibration import Labelled, fit_novelty, set_thresholds
from lvqserve.card import ModelCard
from lvqserve.files import write_atomically
from lvqserve.model_file import TRAINING_KEY, ModelFile, check_destination, set_metadata
from lvqtrain import Checkpoint
from lvqtrain.run import RunState
from lvqtrain.sample import CalibrationSample

__all__ = ["export"]

log = logging.getLogger(__name__)

COMPARED = 64


def export(run: str | os.PathLike[str], out: str | os.PathLike[str]) -> ModelFile:
    """Build the graph, calibrate it, compare it with PyTorch, and only then write it.

    Raises:
        LvqError: The run is missing or damaged, or the graph fails a check.
    """
    run, out = Path(run), Path(out)
    check_destination(out)
    checkpoint = Checkpoint.load(run)
    state = checkpoint.state
    sample = CalibrationSample.load(run, state)
    if state.progress < 1:
        log.warning("%s has done only %.0f%% of its training.", run, 100 * state.progress)

    proto = build_graph(checkpoint)
    parameters = checkpoint.network.size()
    set_metadata(proto, _card(state, parameters), {TRAINING_KEY: sample.training_fingerprints})
    model = ModelFile.parse(proto.SerializeToString(), str(out))
    fitting = Labelled(sample.fitting, sample.fitting_labels)
    model = fit_novelty(model, fitting, sample.fitting_groups)
    model = set_thresholds(model, Labelled(sample.held_out, sample.held_out_labels))

    difference = parity.check(model, checkpoint.network, sample.held_out[:COMPARED])
    log.info("ONNX Runtime agrees with PyTorch on held-out images, to %.1e.", difference)
    write_atomically(out, model.content)
    return model


def _card(state: RunState, parameters: int) -> ModelCard:
    return ModelCard(
        classes=tuple(state.classes),
        preparation=state.preparation,
        preset=state.recipe.preset,
        parameters=parameters,
        training={
            "images": state.training_images,
            "outlier_images": state.outlier_images,
            "steps": state.step,
            "recipe": state.recipe.model_dump(mode="json", exclude_none=True),
        },
    )
