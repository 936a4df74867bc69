"""A CSV of paths and labels, as spreadsheets save it."""

import csv
import io
import logging
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from lvqserve.datasets.samples import SPLIT_NAMES, WHOLE, Dataset, Samples, class_name
from lvqserve.errors import LvqError, some
from lvqserve.walk import IMAGE_SUFFIXES

log = logging.getLogger(__name__)

# Headings count without case, spaces and punctuation. An earlier one wins over a later one.
HEADINGS = {
    "path": "path filepath imagepath filename file imagefile imagename image img photo".split(),
    "label": "label class classname category labels target".split(),
    "group": ["group", "groupid"],
    "split": ["split", "subset", "partition", "set"],
}
DELIMITERS = ",;\t|"
TITLE_ROWS = 20
NO_VALUE = {"", "#N/A", "#REF!", "#VALUE!", "#NAME?"}


class Entry(NamedTuple):
    line: int
    path: str
    label: str
    group: str
    split: str


def open_table(file: Path) -> Dataset:
    """Paths are relative to the file's folder. `group` and `split` columns are optional."""
    entries = _without_repeats(_entries(file), file)
    _check_spellings(entries, file)
    if entries and not any(os.path.exists(entry.path) for entry in entries):
        raise LvqError(
            f"{file}: none of its images exists, such as {entries[0].path} on line "
            f"{entries[0].line}; paths count from the folder that the CSV is in"
        )
    splits = defaultdict(list)
    for entry in entries:
        splits[entry.split].append(entry)
    return Dataset(
        {
            split: Samples(
                str(file) if split == WHOLE else f"{file}:{split}",
                [entry.path for entry in rows],
                [entry.label for entry in rows],
                [entry.group for entry in rows],
            )
            for split, rows in splits.items()
        }
    )


def _entries(file: Path) -> list[Entry]:
    rows, columns = _rows(file)
    entries, unlabelled = [], []
    for line, row in rows:
        cells = {key: row[at].strip() if at < len(row) else "" for key, at in columns.items()}
        path, label = cells["path"], class_name(cells["label"])
        if _columns(row) == columns or not (path or label):
            continue
        if not path:
            raise LvqError(f"{file}, line {line}: the label {label!r} has no path")
        if label in NO_VALUE:
            unlabelled.append(str(line))
            continue
        split = SPLIT_NAMES.get(cells["split"].lower()) if "split" in cells else WHOLE
        if split is None:
            raise LvqError(
                f"{file}, line {line}: the split must be train, val or test, not {cells['split']!r}"
            )
        label, group = _whole(label), _whole(class_name(cells.get("group", "")))
        entries.append(Entry(line, _locate(path, file.parent), label, group, split))
    if unlabelled:
        log.warning("%s: left out for lack of a label: line %s", file, some(unlabelled))
    return entries


def _rows(file: Path) -> tuple[list[tuple[int, list[str]]], dict[str, int]]:
    """The rows below the header, with their line numbers, and where each column stands."""
    try:
        text = file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LvqError(f"{file}, line {line}: not UTF-8 text; save it as CSV UTF-8") from error
    lines = io.StringIO(text, newline="").readlines()
    try:
        delimiter, start, columns, width = _find_header(lines, file)
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        rows = [(start + reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise LvqError(f"{file} is not valid CSV: {error}") from error
    for line, row in rows:
        if any(cell.strip() for cell in row[width:]):
            raise LvqError(
                f"{file}, line {line}: more cells than columns; quote any that hold {delimiter!r}"
            )
        if any("\n" in cell.strip() for cell in row[columns["label"] :][:1]):
            raise LvqError(f"{file}, line {line}: a label runs over lines; is a quote left open?")
    return rows, columns


def _find_header(lines: list[str], file: Path) -> tuple[str, int, dict[str, int], int]:
    """The delimiter, the first line of data, the columns, and how many cells a row may have."""
    for number, line in enumerate(lines[:TITLE_ROWS]):
        for delimiter in DELIMITERS:
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if columns := _columns(row):
                for at in columns.values():
                    if [_plain(cell) for cell in row].count(_plain(row[at])) > 1:
                        raise LvqError(f"{file} has two columns named {row[at]!r}: remove one")
                return delimiter, number + 1, columns, len(row)
            if len(row) == 2 and os.path.splitext(row[0].strip())[1].lower() in IMAGE_SUFFIXES:
                return delimiter, number, {"path": 0, "label": 1}, 2
    first = repr(lines[0].strip()[:80]) if lines else "empty"
    raise LvqError(f"{file} needs columns named `path` and `label`; its first line is {first}")


def _whole(cell: str) -> str:
    """A column of whole numbers with a gap in it is often saved as 7.0."""
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", cell)


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _columns(row: list[str]) -> dict[str, int]:
    """Where the columns stand, if the row is a header."""
    plain = [_plain(cell) for cell in row]
    found = {
        key: places[0]
        for key, names in HEADINGS.items()
        if (places := [plain.index(name) for name in names if name in plain])
    }
    return found if "path" in found and "label" in found else {}


def _locate(written: str, folder: Path) -> str:
    """Lists made on Windows use backslashes, and those made on macOS may split accents."""
    slashed = written.replace("\\", "/")
    forms = (written, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
    paths = [str(folder / form) for form in dict.fromkeys(forms)]
    return next((path for path in paths if os.path.exists(path)), paths[0])


def _without_repeats(entries: list[Entry], file: Path) -> list[Entry]:
    first: dict[tuple[str, str], Entry] = {}
    for entry in entries:
        earlier = first.setdefault((entry.path, entry.split), entry)
        if earlier.label != entry.label:
            raise LvqError(
                f"{file}: {entry.path} is {earlier.label!r} on line {earlier.line}, but "
                f"{entry.label!r} on line {entry.line}"
            )
    return list(first.values())


def _check_spellings(entries: list[Entry], file: Path) -> None:
    """`Cat` and `cat` are most likely one class, though `A` and `a` may well be two."""
    spellings = defaultdict(set)
    for label in {entry.label for entry in entries}:
        spellings[_plain(unicodedata.normalize("NFKC", label)) or label].add(label)
    for labels in spellings.values():
        if len(labels) > 1:
            names = " and ".join(map(repr, sorted(labels)))
            log.warning(
                "%s: %s count as different classes; if they are one, spell it one way", file, names
            )
