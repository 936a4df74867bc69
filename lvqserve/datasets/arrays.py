"""Data sets held in arrays: IDX files and npz archives."""

import gzip
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lvqserve.datasets.samples import WHOLE, Dataset, Samples, class_name, split_named_in
from lvqserve.errors import LvqError, some

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
IDX_IMAGES = re.compile(r"images(.idx)[34](.*ubyte)?(\.gz)?$", re.IGNORECASE)
NPZ_KEYS = {
    WHOLE: [("x", "y"), ("images", "labels")],
    "train": [("x_train", "y_train"), ("train_images", "train_labels")],
    "val": [("x_val", "y_val"), ("x_valid", "y_valid"), ("val_images", "val_labels")],
    "test": [("x_test", "y_test"), ("test_images", "test_labels")],
}


def is_idx_images(file: Path) -> bool:
    return IDX_IMAGES.search(file.name) is not None


def open_idx(files: list[Path]) -> Dataset:
    splits: dict[str, Path] = {}
    for file in files:
        split = split_named_in(file.name) or WHOLE
        first = splits.setdefault(split, file)
        if first.name != file.name.removesuffix(".gz") and first != file:
            raise LvqError(f"{first} and {file} are both images of one split: name one of them")
    return Dataset({split: read_idx_pair(file) for split, file in splits.items()})


def read_idx_pair(file: Path) -> Samples:
    """IDX images, with the labels of the file beside them if there is one."""
    name = IDX_IMAGES.sub(r"labels\g<1>1\g<2>", file.name)
    beside = [path for end in ("", ".gz") if (path := file.with_name(name + end)).is_file()]
    x, y = _read_idx(file), _read_idx(beside[0]) if beside else None
    return _to_samples(str(file), x, y, _white(str(file), [x]))


def read_maybe_gzipped(file: Path) -> NDArray[np.uint8]:
    """A plain file is mapped, not read."""
    with file.open("rb") as stream:
        zipped = stream.read(2) == b"\x1f\x8b"
    try:
        if zipped:
            return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8)
        return np.asarray(np.memmap(file, mode="r"))
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise LvqError(f"{file} is damaged, or is cut short: {error}") from error


def _read_idx(file: Path) -> NDArray[Any]:
    content = read_maybe_gzipped(file)
    try:
        if content[:2].any():
            raise ValueError("wrong signature")
        start = 4 + 4 * int(content[3])
        return content[start:].view(IDX_TYPES[content[2]]).reshape(content[4:start].view(">u4"))
    except (ValueError, LookupError) as error:
        raise LvqError(f"{file} is not an IDX file, or is cut short: {error}") from error


def open_npz(file: Path) -> Dataset:
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            keys = {key.lower(): key for key in archive.files}
            found = {
                split: (x, archive[keys[x]], archive[keys[y]] if y in keys else None)
                for split, pairs in NPZ_KEYS.items()
                for x, y in pairs
                if x in keys
            }
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise LvqError(f"{file} is not an npz file of plain arrays: {error}") from error
    if not found:
        raise LvqError(
            f"{file} has no array `x` or `x_train`, only {some(list(keys.values())) or 'nothing'}"
        )
    white = _white(str(file), [x for _, x, _ in found.values()])
    return Dataset(
        {
            split: _to_samples(str(file) if split == WHOLE else f"{file}:{key}", x, y, white)
            for split, (key, x, y) in found.items()
        }
    )


def _to_samples(name: str, x: NDArray[Any], y: NDArray[Any] | None, white: int) -> Samples:
    if x.ndim == 4 and x.shape[1] <= 4 < x.shape[3]:  # Channels first, as PyTorch keeps them.
        x = x.transpose(0, 2, 3, 1)
    if x.ndim not in (3, 4) or 0 in x.shape[1:]:
        raise LvqError(
            f"{name}: images must be [image, height, width] or [image, height, width, channel], "
            f"got {list(x.shape)}"
        )
    return Samples(name, _as_pixels(x, white), None if y is None else _as_labels(name, y, len(x)))


def _white(name: str, arrays: list[NDArray[Any]]) -> int:
    """One scale for all splits. Filters leave floats a little outside their range."""
    if strange := [x.dtype for x in arrays if x.dtype.kind not in "buif"]:
        raise LvqError(f"{name}: pixels must be numbers, got {strange[0]}")
    arrays = [x for x in arrays if x.size and not _are_pixels(x)]
    if not arrays:
        return 255
    low, high = (float(pick([pick(x) for x in arrays])) for pick in (np.min, np.max))
    floating = any(x.dtype.kind in "bf" for x in arrays)
    for white in (1, 255, 65535) if floating else (255, 65535):
        slack = 0.3 * min(white, 255, high) if floating else 0
        if low >= -slack and high <= white + slack:
            return white
    raise LvqError(f"{name}: pixels must lie in 0..1, 0..255 or 0..65535, not {low:g}..{high:g}")


def _are_pixels(x: NDArray[Any]) -> bool:
    return x.dtype.kind == "u" and x.itemsize <= 2


def _as_pixels(x: NDArray[Any], white: int) -> NDArray[Any]:
    if _are_pixels(x):
        return x
    scaled = np.rint(x.astype(np.float32).clip(0, white) * (255 if white == 1 else 1))
    return np.asarray(scaled, np.uint16 if white > 255 else np.uint8)


def _as_labels(name: str, y: NDArray[Any], count: int) -> list[str]:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and y.dtype.kind in "buif" and ((y != 0).sum(1) == 1).all():
        y = y.argmax(1)
    if y.shape != (count,):
        raise LvqError(f"{name}: {count} images need {count} labels, got shape {list(y.shape)}")
    if y.dtype.kind == "f":
        if not (np.isfinite(y) & (y == np.rint(y))).all():
            raise LvqError(f"{name}: labels must be whole numbers or names")
        y = y.astype(np.int64)
    values, inverse = np.unique(y, return_inverse=True)
    names = [class_name(v if isinstance(v, bytes) else str(v)) for v in values.tolist()]
    return [names[index] for index in inverse.tolist()]
