"""The results file. It is its own journal: a resume reads it to learn which files are done."""

import os
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lvqserve.classifier import Classifier
from lvqserve.errors import LvqError, require
from lvqserve.files import printable
from lvqserve.scoring.chunks import Row
from lvqserve.scoring.formats import Csv, JsonLines, Table, Written

SUFFIXES = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
ENCODERS: dict[str, type[Csv | JsonLines | Table]] = {
    "csv": Csv,
    "jsonl": JsonLines,
    "table": Table,
}


class Stream:
    """Rows to a stream that is already open."""

    def __init__(self, file: BinaryIO, form: str, classifier: Classifier) -> None:
        self.file, self.paths = file, list[Path]()
        self.encoder = ENCODERS[form](classifier.classes, classifier.file.sha256)

    @contextmanager
    def opened(self, roots: Sequence[str], count: Callable[[Written], None]) -> Iterator[None]:
        self.file.write(self.encoder.header())
        yield

    def is_done(self, path: str) -> bool:
        return False

    def write(self, rows: Sequence[Row]) -> None:
        self.file.write(self.encoder.encode(rows))
        self.file.flush()


class ResultsFile:
    """Rows to a CSV, JSON Lines or Parquet file. They may come in any order.

    Attributes:
        paths: The files that it writes.
    """

    def __init__(
        self, path: Path, form: str | None, classifier: Classifier, *, resume: bool, overwrite: bool
    ) -> None:
        by_suffix = SUFFIXES.get(path.suffix.lower())
        if form and by_suffix and form != by_suffix:
            raise LvqError(f"--format {form} does not fit the name {path}")
        form = form or by_suffix
        if form not in SUFFIXES.values():
            raise LvqError(f"{path}: --out must end in .csv, .jsonl or .parquet")
        if resume and overwrite:
            raise LvqError("give --resume or --overwrite, not both")
        if form == "parquet":
            require("parquet", "Parquet", "pyarrow")
        self.path, self.classifier, self.resume = path, classifier, resume
        self.rows = path.with_name(f"{path.name}.partial") if form == "parquet" else path
        self.paths = [path, self.rows]
        self.encoder = (Csv if form == "csv" else JsonLines)(
            classifier.classes, classifier.file.sha256
        )
        for there in filter(os.path.exists, self.paths):
            if not there.is_file():
                raise LvqError(f"cannot write {there}: it is not a regular file")
            if there.stat().st_size and not (resume or overwrite):
                raise LvqError(
                    f"{there} exists: go on with --resume, or replace it with --overwrite"
                )
        self._done: sqlite3.Connection | None = None

    @contextmanager
    def opened(self, roots: Sequence[str], count: Callable[[Written], None]) -> Iterator[None]:
        """Take up what is there, calling `count` for each row, and finish the file at the end."""
        converted = self.rows != self.path
        if converted:
            from lvqserve.scoring import parquet
        reopened = converted and self.resume and self.path.exists() and not self.rows.exists()
        if reopened:
            parquet.to_json_lines(self.path, self.rows)
        with self._writing():
            self.rows.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.rows.open("a+b", buffering=0)
        # A database without a name lives in a temporary file, so memory does not grow with it.
        with self._file, closing(sqlite3.connect("")) as done:
            self._lock()
            try:
                end = self._take_up(done, roots, count) if self.resume else 0
            except LvqError:
                if reopened:
                    self.rows.unlink()
                raise
            with self._writing():
                self._file.truncate(end)
            self._append(b"" if end else self.encoder.header())
            yield
            with self._writing():
                os.fsync(self._file.fileno())
            if converted:
                parquet.from_json_lines(self.rows, self.path, self.classifier.classes)
        if converted:
            self.rows.unlink()

    def is_done(self, path: str) -> bool:
        """Each row answers for one file only, even if two names are written alike."""
        if self._done is None:
            return False
        query = "DELETE FROM done WHERE rowid = (SELECT rowid FROM done WHERE path = ?)"
        return self._done.execute(query, [_key(path)]).rowcount > 0

    def write(self, rows: Sequence[Row]) -> None:
        self._append(self.encoder.encode(rows))

    def _append(self, content: bytes) -> None:
        with self._writing():
            while content:
                content = content[self._file.write(content) :]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = (
                "; the rows so far are kept, and --resume goes on" if self.rows.is_file() else ""
            )
            raise LvqError(f"cannot write {self.rows}: {error.strerror}{advice}") from error

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # Some network file systems have no locks.
                try:
                    fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError as error:
                    raise LvqError(f"another process is writing {self.path}") from error

    def _take_up(
        self, done: sqlite3.Connection, roots: Sequence[str], count: Callable[[Written], None]
    ) -> int:
        """Check and index the whole rows, and return the offset of their end."""
        places, end = {_key(root) for root in roots}, 0
        try:
            done.execute("CREATE TABLE done (path TEXT)")
            with self.rows.open("rb") as file:
                for row, offset in self.encoder.decode(file):
                    key, end = _key(row.path), offset
                    self._check(row, key, places)
                    done.execute("INSERT INTO done VALUES (?)", [key])
                    count(row)
            done.execute("CREATE INDEX by_path ON done (path)")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise LvqError(
                f"cannot resume {self.path}: it has been changed, or is not from this model and "
                f"command ({error})"
            ) from error
        except sqlite3.Error as error:
            raise LvqError(
                f"cannot resume {self.path}: in the temporary folder, {error}"
            ) from error
        self._done = done
        return end

    def _check(self, row: Written, key: str, places: set[str]) -> None:
        ours, rule = self.classifier.file.sha256, self.classifier.rule
        if row.model != ours:
            fault = f"it is from a different model ({row.model[:12]}, not {ours[:12]})"
        elif row.p_value is not None and rule.status(row.p_value, row.probabilities) != row.status:
            fault = "it was scored with a different --false-reject-rate or --margin"
        elif not _under(key, places):
            fault = f"it has a row for {row.path}, which is not under the paths given, from here"
        else:
            return
        raise LvqError(f"cannot resume {self.path}: {fault}")


def _key(path: str) -> str:
    return printable(os.path.abspath(path))


def _under(path: str, places: set[str]) -> bool:
    while path not in places:
        path, name = os.path.split(path)
        if not name:
            return False
    return True
