"""Prepared images in one flat file, so that a set of any size is decoded once."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lvqserve.images import Pixels


class PixelCache:
    """Rows are read, not mapped: the system caches what fits, and the process stays small."""

    def __init__(self, path: Path, shape: tuple[int, int, int]) -> None:
        self.path, self.shape = path, shape
        self._row_bytes = math.prod(shape)

    def __len__(self) -> int:
        return self.path.stat().st_size // self._row_bytes if self.path.exists() else 0

    def take(self, rows: Iterable[int]) -> Pixels:
        rows = list(rows)
        pixels = np.empty((len(rows), *self.shape), np.uint8)
        with self.path.open("rb", buffering=0) as file:
            for row, image in zip(rows, pixels, strict=True):
                file.seek(int(row) * self._row_bytes)
                file.readinto(image.data)
        return pixels
