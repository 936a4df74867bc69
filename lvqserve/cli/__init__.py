"""The `lvqserve` command. Each command parses, calls one library function, and prints.

Libraries are imported inside the commands, so that `--help` starts at once and only training and
export need PyTorch.
"""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from lvqserve import __version__
from lvqserve.cli import terminal
from lvqserve.cli.terminal import note
from lvqserve.errors import LvqError, require

SOME_UNREADABLE, COULD_NOT_RUN, PIPE_CLOSED = 1, 2, 141

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

DATA_HELP = "A folder per class, a CSV of paths and labels, an npz, or a benchmark's files."
MODEL_HELP = "An exported ONNX file. By default, the bundled digit model."
Data = Annotated[Path, Argument(help=DATA_HELP, metavar="DATA")]
Model = Annotated[Path | None, Option(help=MODEL_HELP, metavar="FILE", envvar="LVQSERVE_MODEL")]
Device = Annotated[
    Literal["auto", "cuda", "cpu"],
    Option(help="auto takes CUDA where it works.", envvar="LVQSERVE_DEVICE"),
]
Rate = Annotated[
    float | None,
    Option(help="The share of known images that may be called novel.", show_default="0.01"),
]
Margin = Annotated[
    float | None, Option(help="Call it ambiguous when the top two probabilities differ by less.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Grouped = Annotated[
    bool, Option("--group-by-folder", help="Each subfolder of a class shows one object.")
]


def _version(asked: bool) -> None:
    if asked:
        print(f"lvqserve {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """An image classifier that knows when it doesn't know."""


@app.command()
def train(
    data: Data,
    out: Annotated[Path, Option(help="The run folder to make.", metavar="RUN")],
    preset: Annotated[
        str | None, Option(help="fast, paper or capsnet.", show_default="fast")
    ] = None,
    config: Annotated[Path | None, Option(help="A recipe in TOML.", metavar="FILE")] = None,
    epochs: Annotated[int | None, Option(help="Passes over the data.")] = None,
    minutes: Annotated[float | None, Option(help="Fit the whole schedule into this time.")] = None,
    classes: Annotated[str | None, Option(help="Train on these alone.", metavar="A,B,..")] = None,
    outliers: Annotated[
        Path | None, Option(help="Real unknowns to train against.", metavar="DATA")
    ] = None,
    prepare: Annotated[
        Literal["fit", "crop", "pad", "ink"] | None,
        Option(
            help="How pictures reach the model's size; ink is for marks on paper.",
            show_default="fit",
        ),
    ] = None,
    size: Annotated[str | None, Option(help="The model's size, as 48 or HEIGHTxWIDTH.")] = None,
    deep_white: Annotated[
        float | None, Option(help="White in images of over 8 bits, such as 4095.")
    ] = None,
    group_by_folder: Grouped = False,
    decoder: Annotated[
        bool | None, Option(help="Also train a network that rebuilds the image.")
    ] = None,
    seed: Annotated[
        int | None, Option(help="Decides all that is random.", show_default="0")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")] = False,
    device: Device = "auto",
) -> None:
    """Train a model on labelled images."""
    require("train", "Training", "torch", "safetensors", "tomli_w")
    import lvqtrain

    with terminal.progress_bar() as progress:
        state = lvqtrain.train(
            data,
            out,
            config=config,
            outliers=outliers,
            resume=resume,
            device=device,
            progress=progress,
            preset=preset,
            epochs=epochs,
            minutes=minutes,
            classes=None if classes is None else [c for c in classes.split(",") if c.strip()],
            images={"mode": prepare, "size": size, "deep_white": deep_white},
            group_by_folder=group_by_folder or None,
            decoder=decoder,
            seed=seed,
        )
    note(f"Finished after {state.seconds:.0f} s. Next: lvqserve export {out} --out model.onnx")
    _finish(state.unreadable_images)


@app.command()
def export(
    run: Annotated[Path, Argument(help="A folder that `train` made.", metavar="RUN")],
    out: Annotated[Path, Option(help="The file to write.", metavar="FILE.onnx")],
    precision: Annotated[Literal["fp32"], Option(help="Of the weights.")] = "fp32",
) -> None:
    """Turn a run into one calibrated ONNX file."""
    require("train", "Export", "torch", "safetensors", "tomli_w")
    import lvqexport

    model = lvqexport.export(run, out)
    note(f"Calibrated on {terminal.describe_calibration(model)}.")
    note(f"Wrote {out} ({len(model.content) / 1e6:.2f} MB, {precision}).")


@app.command()
def score(
    paths: Annotated[list[str], Argument(help="Images, and folders of them.", metavar="PATH...")],
    model: Model = None,
    out: Annotated[
        Path | None, Option(help="A .csv, .jsonl or .parquet file to write.", metavar="FILE")
    ] = None,
    form: Annotated[
        Literal["table", "csv", "jsonl"] | None,
        Option("--format", help="For standard output.", show_default="table"),
    ] = None,
    false_reject_rate: Rate = None,
    margin: Margin = None,
    resume: Annotated[bool, Option("--resume", help="Add only the rows that --out lacks.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
    copy_to: Annotated[
        Path | None, Option(help="Sort copies into a folder per class here.", metavar="DIR")
    ] = None,
    engine: Annotated[Literal["local"], Option(help="Where the work runs.")] = "local",
    device: Device = "auto",
) -> None:
    """Classify images, and say which are novel."""
    from lvqserve import Classifier, scoring

    classifier = Classifier(
        model, device=device, false_reject_rate=false_reject_rate, margin=margin
    )
    # Rows that scroll past on the terminal are progress enough.
    try:
        with terminal.progress_bar(wanted=out is not None or not sys.stdout.isatty()) as progress:
            summary = scoring.score(
                classifier,
                paths,
                out or sys.stdout.buffer,
                form=form,
                resume=resume,
                overwrite=overwrite,
                copy_to=copy_to,
                progress=progress,
            )
    except BrokenPipeError:
        _abandon_output()
        raise typer.Exit(PIPE_CLOSED) from None
    terminal.show_summary(summary, classifier.classes)
    note(f"Device: {classifier.runtime.describe()}")
    raise typer.Exit(SOME_UNREADABLE if summary.by_status["error"] else 0)


@app.command()
def evaluate(
    data: Data,
    model: Model = None,
    novel: Annotated[
        list[Path] | None, Option(help="A set of unknowns; may be repeated.", metavar="DATA")
    ] = None,
    false_reject_rate: Rate = None,
    margin: Margin = None,
    resize: Annotated[bool, Option(help="Prepare images, or use them as they are.")] = True,
    viewpoints: Annotated[
        Literal["familiar-azimuth", "novel-azimuth", "familiar-elevation", "novel-elevation"]
        | None,
        Option(help="Of smallNORB, only these."),
    ] = None,
    as_json: Json = False,
    device: Device = "auto",
) -> None:
    """Measure error and rejection on labelled images."""
    from lvqserve import Classifier, evaluation

    classifier = Classifier(
        model, device=device, false_reject_rate=false_reject_rate, margin=margin
    )
    result = evaluation.evaluate(
        classifier, data, novel or [], resize=resize, viewpoints=viewpoints
    )
    if as_json:
        print(json.dumps(result.model_dump(), indent=2))
    else:
        terminal.show_evaluation(result)
    note(f"Device: {classifier.runtime.describe()}")
    _finish(len(result.unreadable))


@app.command()
def calibrate(
    data: Data,
    out: Annotated[Path, Option(help="The file to write.", metavar="FILE.onnx")],
    model: Model = None,
    refit: Annotated[
        bool, Option("--refit", help="Also relearn what is familiar, from half of the images.")
    ] = False,
    group_by_folder: Grouped = False,
) -> None:
    """Make the false-reject rate hold for your own images."""
    from lvqserve.calibration import recalibrate

    result, unreadable = recalibrate.calibrate(
        data, model, out, refit=refit, group_by_folder=group_by_folder
    )
    note(f"Calibrated on {terminal.describe_calibration(result)}.")
    note(f"Wrote {out}.")
    _finish(len(unreadable))


@app.command()
def inspect(
    file: Annotated[
        Path | None, Argument(help=MODEL_HELP, metavar="[FILE]", envvar="LVQSERVE_MODEL")
    ] = None,
    as_json: Json = False,
    device: Device = "auto",
) -> None:
    """Show a model's card, and the device that it would run on."""
    from lvqserve import Classifier

    classifier = Classifier(file, device=device)
    if as_json:
        print(json.dumps(classifier.describe().model_dump(), indent=2))
    else:
        terminal.show_model(classifier.file, classifier.runtime.describe())


@app.command()
def serve(
    model: Model = None,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The port to listen on.", min=1, max=65535)] = 3000,
    workers: Annotated[int | None, Option(help="Processes.", show_default="1")] = None,
    false_reject_rate: Rate = None,
    margin: Margin = None,
    device: Device = "auto",
) -> None:
    """Start the HTTP service, as `bentoml serve` does in a checkout."""
    from lvqserve.service.launch import launch

    launch(
        host,
        port,
        model=model,
        workers=workers,
        false_reject_rate=false_reject_rate,
        margin=margin,
        device=device,
    )


def _finish(unreadable: int) -> None:
    if unreadable:
        note(f"{unreadable:,} unreadable file{'s were' if unreadable > 1 else ' was'} skipped.")
        raise typer.Exit(SOME_UNREADABLE)


def _abandon_output() -> None:
    """What could not be written must not be tried again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main() -> None:
    for package in ("lvqserve", "lvqtrain", "lvqexport"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [terminal.NoteHandler()], False
        logger.setLevel(logging.INFO)
    try:
        app(prog_name="lvqserve")
    except (LvqError, OSError, MemoryError) as error:
        note(f"Error: {str(error) or 'out of memory'}", "red")
        if isinstance(error, OSError):
            _abandon_output()
        sys.exit(COULD_NOT_RUN)
