"""Seeded pictures to test with. They are drawn with Pillow, and share no code with training."""

import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from lvqserve.images import Pixels

SIGNS = "AEFHKMNRWXYkmnwx#%&*+=@<>?"
"""Letters and signs that resemble no digit."""

# Each digit's ways of being written: strokes of x, y points on a grid of 10 by 10.
STROKES = {
    0: ["5,0 2,2 1,5 2,8 5,10 8,8 9,5 8,2 5,0"],
    1: ["5,0 5,5 5,10", "3,2 6,0;6,0 6,5 6,10"],
    2: ["1,2 4,0 8,1 7,5 1,10;1,10 9,10"],
    3: ["2,1 6,0 8,2 4,5;4,5 8,6 8,9 5,10 1,9"],
    4: ["3,0 1,6;1,6 9,6;7,1 7,10", "7,0 1,7;1,7 9,7;7,0 7,10"],
    5: ["8,0 2,0;2,0 2,4;2,4 6,4 9,7 6,10 1,9"],
    6: ["7,0 3,3 2,7 4,10 8,9 8,6 5,5 2,7"],
    7: ["1,0 9,0;9,0 6,5 4,10", "1,0 9,0;9,0 4,10;3,5 9,5"],
    8: ["5,0 2,2 5,5 8,8 5,10 2,8 5,5 8,2 5,0"],
    9: ["8,2 5,0 2,2 3,5 6,5 8,2;8,1 8,6 7,10", "8,2 5,0 2,2 3,5 6,5 8,2;8,2 8,7 6,10 2,9"],
}


def affine(digit: Pixels, random: Generator) -> Pixels:
    """On 40x40: turned up to 20 degrees, sheared and scaled up to 20%, and placed anywhere."""
    angle = math.radians(random.uniform(-20, 20))
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    shear = np.array([[1, random.uniform(-0.2, 0.2)], [0, 1]])
    back = np.linalg.inv(turn @ shear @ np.diag(random.uniform(0.8, 1.2, 2)))
    terms = np.column_stack([back, 14 - back @ [24, 24]]).ravel().tolist()
    moved = Image.fromarray(digit).transform(
        (48, 48), Image.Transform.AFFINE, terms, Image.Resampling.BILINEAR
    )
    moved = moved.crop(moved.getbbox())
    canvas = Image.new("L", (40, 40))
    left, top = (int(random.integers(max(1, 41 - side))) for side in moved.size)
    canvas.paste(moved, (left, top))
    return np.asarray(canvas)


def printed(characters: str, fonts: Sequence[Path]) -> Iterator[tuple[str, Image.Image]]:
    for path in fonts:
        font = ImageFont.truetype(path, 70)
        for character in characters:
            page = Image.new("L", (120, 120), 255)
            ImageDraw.Draw(page).text((60, 60), character, 0, font, anchor="mm")
            yield character, page


def photographed(digit: Pixels | None, random: Generator) -> bytes:
    """A JPEG of a digit in dark pen, or of none: off centre, in uneven light, with a shadow."""
    width, height = 480, 360
    stroke = Image.new("L", (width, height))
    if digit is not None:
        side, level = int(random.integers(110, 330)), random.uniform(0.4, 0.7) * digit.max()
        large = Image.fromarray(digit).resize((side, side), Image.Resampling.BICUBIC)
        corner = (int(random.integers(width - side)), int(random.integers(height - side)))
        stroke.paste(large.point(lambda value: 255 * (value > level)), corner)
    ink = np.asarray(stroke.filter(ImageFilter.GaussianBlur(random.uniform(0.5, 1.5)))) / 255
    y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    a, b, c, d, e = random.uniform(-1, 1, 5)
    light = 0.75 + 0.12 * (a * x + b * y) - random.uniform(0, 0.12) * (x * x + y * y)
    light *= 1 - random.uniform(0, 0.15) * (1 + np.tanh(12 * (c * x + d * y + e)))
    pen, paper = random.uniform(0.1, [0.3, 0.3, 0.6]), random.uniform([0.95, 0.92, 0.8], 1)
    colour = 255 * light[..., None] * (paper + ink[..., None] * (pen - paper))
    colour += random.normal(0, random.uniform(1, 6), (height, width, 1))
    file = io.BytesIO()
    Image.fromarray(colour.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=85)
    return file.getvalue()


def painted(digit: int, random: Generator) -> Image.Image:
    """As with a mouse in a paint program: a hard round brush of any width, and a shaky hand."""
    canvas = Image.new("RGB", (400, 300), "white")
    height = random.uniform(90, 240)
    size = np.array([height * random.uniform(0.5, 0.8), height])
    corner = random.uniform(25, np.array(canvas.size) - size - 25)
    slant, brush = random.uniform(-0.05, 0.2), int(random.uniform(1, height / 9))
    colour = ["black", "blue", "red", "green"][random.integers(4)]
    shake = random.normal(0, 0.3, (11, 11, 2))  # By grid point, so that strokes still meet.
    pen = ImageDraw.Draw(canvas)
    for stroke in random.choice(STROKES[digit]).split(";"):
        grid = np.array([point.split(",") for point in stroke.split()], int)
        points = grid + shake[grid[:, 0], grid[:, 1]]
        points[:, 0] += slant * (5 - points[:, 1]) * size[1] / size[0]
        for _ in range(3):  # Chaikin's corner cutting makes a curve of the polygon.
            cuts = np.stack([3 * points[:-1] + points[1:], points[:-1] + 3 * points[1:]], 1) / 4
            points = np.concatenate([points[:1], cuts.reshape(-1, 2), points[-1:]])
        path = corner + points / 10 * size
        pen.line(path.ravel().tolist(), colour, brush, "curve")
        for end in path[[0, -1]]:
            pen.circle(end.tolist(), (brush - 1) / 2, colour)
    return canvas


def blanks_and_noise(random: Generator) -> Pixels:
    """At 28x28: flat grays, and uniform, Gaussian and salt-and-pepper noise."""
    shape = (200, 28, 28)
    levels, spreads = random.uniform(0, 255, (2, 200, 1, 1))
    images = [
        np.broadcast_to(np.arange(0, 256, 3)[:, None, None], (86, 28, 28)),
        random.uniform(0, 256, shape),
        random.normal(levels, spreads / 3, shape),
        255 * (random.random(shape) < random.uniform(0.02, 0.98, (200, 1, 1))),
    ]
    return np.concatenate(images).clip(0, 255).astype(np.uint8)
