"""Prepared images in one flat file, so that a set of any size is decoded once."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lvqserve.card import Preparation
from lvqserve.images import Pixels


class PixelCache:
    """Rows are read, not mapped: the system caches what fits, and the process stays small."""

    def __init__(self, path: Path, preparation: Preparation) -> None:
        self.path, self.shape, self._margin = path, preparation.shape, preparation.margin
        self._stored = preparation.with_margin().shape

    def __len__(self) -> int:
        return self.path.stat().st_size // math.prod(self._stored) if self.path.exists() else 0

    def at_once(self, most: int) -> int:
        """How many images, up to `most`, are small enough together to work on as floats."""
        return max(1, min(most, 2**22 // math.prod(self.shape)))

    def take(self, rows: Iterable[int], random: np.random.Generator | None = None) -> Pixels:
        """Images without their margins: cropped in the middle, or at `random`."""
        rows = list(rows)
        pixels, stored = (
            np.empty((len(rows), *self.shape), np.uint8),
            np.empty(self._stored, np.uint8),
        )
        corners = np.full((len(rows), 2), self._margin)
        if random is not None and self._margin:
            corners = random.integers(2 * self._margin + 1, size=corners.shape)
        with self.path.open("rb", buffering=0) as file:
            for row, image, (top, left) in zip(rows, pixels, corners, strict=True):
                file.seek(int(row) * stored.size)
                file.readinto(stored.data)
                image[:] = stored[top : top + self.shape[0], left : left + self.shape[1]]
        return pixels
