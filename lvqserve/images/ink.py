"""The `ink` preparation: from a mark on paper to white on black, laid out as MNIST does it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Gray = NDArray[np.uint8]
Ink = NDArray[np.float32]
Mask = NDArray[np.bool_]

WORKING_SIDE = 400
"""Larger pictures are reduced to between this and twice this before the stroke is looked for."""
BOX = 20 / 28
"""The mark's longer side, as a share of the frame."""
THINNEST = 0.105
"""Thinner strokes, as a share of the mark's longer side, are widened to this."""
FAINTEST = 0.08
"""Less contrast than this, as a share of the paper's brightness, is no stroke."""
ROUGHEST = 0.1
"""Paper whose grain is more than this share of the stroke's contrast is no paper."""
CELLS = 48
"""Specks are told from the mark on a grid of about this many cells a side."""


def lay_out(gray: Gray, height: int, width: int) -> Gray | None:
    """The mark, scaled and centred by its mass. None if the picture is not a mark on paper."""
    if gray.shape == (height, width) and _is_laid_out(gray):
        return gray
    ink = _lift(gray)
    if ink is None:
        return None
    mark = _widen(_isolate(ink))
    scale = BOX * min(height / mark.shape[0], width / mark.shape[1])
    if not 0.99 < scale < 1.12:  # Resampling would only blur a mark that has the size already.
        size = [max(1, round(side * scale)) for side in mark.shape[::-1]]
        mark = np.asarray(Image.fromarray(mark).resize(size, Image.Resampling.LANCZOS)).clip(0)
    mark = mark / max(_level(mark), 1e-6)

    corner = []
    for mass, side in ((mark.sum(1), height), (mark.sum(0), width)):
        centre = float(mass @ np.arange(len(mass))) / max(float(mass.sum()), 1e-6)
        corner.append(min(max(round(side / 2 - centre), 0), side - len(mass)))
    top, left = corner
    frame = np.zeros((height, width), np.uint8)
    frame[top : top + mark.shape[0], left : left + mark.shape[1]] = mark.clip(0, 1) * 255 + 0.5
    return frame


def _is_laid_out(gray: Gray) -> bool:
    """Bright on true black, and not small. At the model's size such a picture is left alone, so
    that a prepared image gets the same answer as in a bare runtime."""
    border = _border(gray)
    if np.count_nonzero(border <= 8) < len(border) / 4 or gray.max() < 128:
        return False
    spans = zip(_box(gray > 8), gray.shape, strict=True)
    return any(span.stop - span.start >= 0.8 * BOX * side for span, side in spans)


def _border(gray: Gray) -> Gray:
    return np.concatenate([gray[0], gray[-1], gray[:, 0], gray[:, -1]])


def _lift(gray: Gray) -> Ink | None:
    """Take the paper away: 0 where there is only paper, and 1 at the stroke's own strength."""
    border = _border(gray)
    counts = np.bincount(border)
    if counts.max() >= 0.9 * len(border):  # A drawing, or a clean scan: the paper is one level.
        level = int(counts.argmax())
        signed = gray.astype(np.float32) - level
        ink = (signed if signed.sum() > 0 else -signed).clip(0) / np.float32(255)
    else:
        ink = _against_uneven_paper(gray)

    strength = _level(ink)
    if strength < FAINTEST:
        return None
    ink /= strength
    paper = ink[~_spread(ink > 0.4, 3 + 2 * (max(ink.shape) // 100))]
    grain = math.sqrt(float(paper @ paper) / paper.size) if paper.size else 1.0
    if grain > ROUGHEST or paper.size < 0.1 * ink.size:
        return None
    floor = min(5 * grain, 0.35)
    return ((ink - floor) / (1 - floor)).clip(0, 1)


def _against_uneven_paper(gray: Gray) -> Ink:
    """Closing removes dark strokes and keeps shadows. Of a picture and its negative, the one that
    closing leaves smoother has the dark ink."""
    reach = max(gray.shape) // 3 | 1
    candidates = []
    for picture in (gray, 255 - gray):
        paper = (255 - _spread(255 - _spread(picture, reach), reach)).astype(np.float32)
        roughness = sum(np.abs(np.diff(paper, axis=axis)).sum() for axis in (0, 1))
        candidates.append((roughness, picture, paper))
    _, picture, paper = min(candidates, key=lambda candidate: candidate[0])
    # Closing follows the peaks of the noise, so bare paper lies a little below it.
    depth = paper - picture
    depth -= np.quantile(depth[::2, ::2], 0.4)
    ink: Ink = depth.clip(0) / np.maximum(paper, 48)
    return ink


def _level(ink: Ink) -> float:
    """The strength of the stroke's core: robust to a few darker specks."""
    values = np.sort(ink[ink >= 0.4 * ink.max()])
    return float(values[int(0.85 * len(values))])


def _spread(values: NDArray[Any], reach: int) -> NDArray[Any]:
    """The largest value in the square of odd side `reach` around each pixel."""
    half = reach // 2
    padded = np.zeros((values.shape[0] + 2 * half, values.shape[1] + 2 * half), values.dtype)
    padded[half : half + values.shape[0], half : half + values.shape[1]] = values
    covered = 1
    while covered < reach:
        step = min(covered, reach - covered)
        padded = np.maximum(padded[step:], padded[:-step])
        padded = np.maximum(padded[:, step:], padded[:, :-step])
        covered += step
    return padded


def _isolate(ink: Ink) -> Ink:
    """Cut out the mark, without dust or the edge of the page."""
    cell = math.ceil(max(ink.shape) / CELLS)
    rows, columns = np.nonzero(ink > 0.4)
    grid = (math.ceil(ink.shape[0] / cell), math.ceil(ink.shape[1] / cell))
    mass = np.bincount(rows // cell * grid[1] + columns // cell, minlength=grid[0] * grid[1])
    mass = mass.reshape(grid)
    wanted = _spread(_wanted(_connected(mass > 0), mass), 5)
    ink = ink * wanted.repeat(cell, 0).repeat(cell, 1)[: ink.shape[0], : ink.shape[1]]
    return ink[_box(ink > 0)]


def _box(mask: Mask) -> tuple[slice, slice]:
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def _connected(mask: Mask) -> list[Mask]:
    """The connected parts. The mask is one long integer, so a step of flooding is a few shifts."""
    stride = (mask.shape[1] // 8 + 1) * 8
    padded = np.zeros((len(mask), stride), bool)
    padded[:, : mask.shape[1]] = mask
    left = int.from_bytes(np.packbits(padded).tobytes())
    parts = []
    while left:
        part, grown = 0, left & -left
        while grown != part:
            part = grown
            wide = part | part << 1 | part >> 1
            grown = (wide | wide << stride | wide >> stride) & left
        left ^= part
        bits = np.unpackbits(np.frombuffer(part.to_bytes(padded.size // 8), np.uint8))
        parts.append(bits.reshape(padded.shape)[:, : mask.shape[1]].view(bool))
    return parts


def _wanted(parts: list[Mask], mass: NDArray[np.intp]) -> Mask:
    """The heavy parts, and the light ones near them, such as the dot of an i."""
    if len(parts) == 1:
        return parts[0]
    inner = np.zeros(mass.shape, bool)
    rim = [side // 8 for side in mass.shape]
    inner[rim[0] : mass.shape[0] - rim[0], rim[1] : mass.shape[1] - rim[1]] = True

    def is_page_edge(part: Mask) -> bool:
        touches = part[[0, -1]].any() or part[:, [0, -1]].any()
        return bool(touches and mass[part & inner].sum() < 0.1 * mass[part].sum())

    parts = [part for part in parts if not is_page_edge(part)] or parts
    weights = np.array([mass[part].sum() for part in parts])
    stack = np.stack(parts)
    mark = stack[weights >= 0.25 * weights.max()].any(0)
    size = max(span.stop - span.start for span in _box(mark))
    near = (stack & _spread(mark, int(size) // 4 * 2 + 3)).any((1, 2))
    wanted: Mask = stack[near & (weights >= 0.02 * weights.max())].any(0)
    return wanted


def _widen(mark: Ink) -> Ink:
    """A pen line is far thinner than MNIST's strokes, and would fade when scaled down."""
    side = max(mark.shape)
    framed = np.zeros((mark.shape[0] + 2, mark.shape[1] + 2), np.float32)
    framed[1:-1, 1:-1] = mark
    down, across = np.diff(framed, axis=0)[:, 1:], np.diff(framed, axis=1)[1:]
    width = 2 * float(mark.sum()) / float(np.hypot(down, across).sum())  # Area over length.
    steps = round((THINNEST * side - width) / (1 - THINNEST) / 2)
    if steps < 1:
        return mark
    mark = np.pad(mark, steps)
    # Squares and crosses together make an octagon, so that diagonals widen as much as uprights.
    squares = round(0.4 * steps)
    mark = _spread(mark, 2 * squares + 1)
    for _ in range(steps - squares):
        before = mark.copy()
        for near, far in ((np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:])):
            np.maximum(mark[near], before[far], out=mark[near])
            np.maximum(mark[:, near], before[:, far], out=mark[:, near])
    return mark
