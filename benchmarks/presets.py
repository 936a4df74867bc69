"""The speed of each preset's graph: one thread, 28x28 pixels, taking turns."""

import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np

import lvqexport
import lvqtrain
from benchmarks.folders import DIGITS
from benchmarks.tables import print_table
from lvqserve.model_file import VERDICT_OUTPUTS, ModelFile
from lvqserve.runtime import Runtime


def main() -> None:
    digits = np.load(DIGITS)
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(
            data := Path(scratch, "data.npz"), x=digits["x_train"][:60], y=digits["y_train"][:60]
        )
        lvqtrain.train(data, run := Path(scratch, "run"), preset="paper", epochs=1)
        models = {"fast": ModelFile.open(), "paper": lvqexport.export(run, run / "paper.onnx")}
    runtimes = [Runtime(model, "cpu") for model in models.values()]
    rows = []
    for batch in (1, 8, 64):
        pixels, calls = digits["x_test"][:batch, ..., None], 64 // batch
        runs = [partial(runtime.run, pixels, VERDICT_OUTPUTS) for runtime in runtimes]
        seconds = [[timeit.timeit(run, number=calls) for run in runs] for _ in range(15)]
        fast, paper = 64 / np.median(seconds, 0)
        rows.append([str(batch), f"{fast:.0f}", f"{paper:.0f}", f"{fast / paper:.1f}"])
    print_table("Images a second", ["batch", *models, "ratio"], rows)


if __name__ == "__main__":
    main()
