"""200,000 mixed good and bad requests. Every answer is checked, and memory is watched."""

import argparse
import asyncio
import gzip
import io
import json
import random
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from PIL import Image

from benchmarks.service.server import ROOT, Server, serving
from benchmarks.tables import print_table
from lvqserve import Classifier

CONNECTIONS = 32
FORM = {"content-type": "multipart/form-data; boundary=boundary"}
INFER = "/v2/models/lvqserve/infer"


@dataclass
class Case:
    """`novelties` are the right answers in order, with None for an unreadable entry."""

    path: str
    body: bytes
    status: int = 200
    novelties: list[float | None] = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)

    def is_answered_by(self, answer: Any) -> bool:
        if self.status != 200:
            return bool(answer["error"])
        if self.path == INFER:
            found = answer["outputs"][0]["data"]
        else:
            found = [e.get("novelty") for e in (answer if isinstance(answer, list) else [answer])]
        wanted, got = np.array(self.novelties, float), np.array(found, float)
        return wanted.shape == got.shape and np.allclose(wanted, got, atol=1e-4, equal_nan=True)


def form(*images: bytes) -> bytes:
    head = b'--boundary\r\nContent-Disposition: form-data; name="images"; filename="a"\r\n\r\n'
    return b"".join(head + image + b"\r\n" for image in images) + b"--boundary--\r\n"


def png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def case_maker() -> Callable[[random.Random], Case]:
    pixels = np.load(ROOT / "tests/data/digits.npz")["x_test"]
    small = [png(Image.fromarray(image)) for image in pixels]
    large = [png(Image.fromarray(255 - image).resize((600, 600))) for image in pixels[:20]]
    answers = Classifier(device="cpu").predict(small + large)
    novelty = {file: answer.novelty for file, answer in zip(small + large, answers, strict=True)}
    bomb, huge = gzip.compress(bytes(65 * 2**20)), png(Image.new("1", (16_000, 16_000)))
    zipped = {"content-encoding": "gzip"}

    def make(chance: random.Random) -> Case:
        at = chance.randrange(len(small))
        a, b, c = small[at], chance.choice(small), chance.choice(large)

        def tensor() -> Case:
            image = {"name": "image", "datatype": "UINT8", "shape": [1, 28, 28, 1]}
            inputs = [image | {"data": pixels[at].tolist()}]
            body = json.dumps({"inputs": inputs, "outputs": [{"name": "novelty"}]})
            return Case(INFER, body.encode(), 200, [novelty[a]])

        weighted: list[tuple[float, Callable[[], Case]]] = [
            (58, lambda: Case("/predict", a, 200, [novelty[a]])),
            (8, lambda: Case("/predict", form(a), 200, [novelty[a]], FORM)),
            (3, lambda: Case("/predict", gzip.compress(a), 200, [novelty[a]], zipped)),
            (0.5, lambda: Case("/predict", c, 200, [novelty[c]])),
            (
                3,
                lambda: Case(
                    "/predict_batch", form(a, b"x", b), 200, [novelty[a], None, novelty[b]], FORM
                ),
            ),
            (2, tensor),
            (6, lambda: Case("/predict", a[: len(a) // 2], 400)),
            (5, lambda: Case("/predict", b"?" + chance.randbytes(300), 400)),
            (4, lambda: Case("/predict?false_reject_rate=7", a, 400)),
            (3, lambda: Case("/predict_batch", form(a)[:-20], 400, headers=FORM)),
            (2, lambda: Case(INFER, a, 400)),
            (5, lambda: Case(f"/{chance.getrandbits(64)}", a, 404)),
            (0.5, lambda: Case("/predict", huge, 413)),
            (0.01, lambda: Case("/predict", bomb, 413, headers=zipped)),
        ]
        weights, kinds = zip(*weighted, strict=True)
        case: Case = chance.choices(kinds, weights)[0]()
        return case

    return make


async def soak(server: Server, count: int) -> tuple[Counter[int], int, list[list[str]]]:
    make, chance, numbers = case_maker(), random.Random(0), iter(range(1, count + 1))
    statuses, wrong, memory = Counter[int](), 0, []

    async def client(session: aiohttp.ClientSession) -> None:
        nonlocal wrong
        for number in numbers:
            case = make(chance)
            async with session.post(case.path, data=case.body, headers=case.headers) as response:
                answer = await response.json()
            statuses[response.status] += 1
            wrong += response.status != case.status or not case.is_answered_by(answer)
            if number % (count // 8) == 0:
                sizes = [worker.memory_info().rss / 1e6 for worker in server.process.children()]
                memory.append([f"{number:,}", ", ".join(f"{size:.0f}" for size in sizes)])

    async with aiohttp.ClientSession(server.url) as session, asyncio.timeout(1800):
        await asyncio.gather(*(client(session) for _ in range(CONNECTIONS)))
    return statuses, wrong, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200_000)
    count = parser.parse_args().requests
    with tempfile.TemporaryDirectory() as home, serving(Path(home), workers=2) as server:
        statuses, wrong, memory = asyncio.run(soak(server, count))
    print_table("Memory", ["requests", "MB in each worker"], memory)
    print(f"\nStatuses: {dict(sorted(statuses.items()))}. Wrong answers: {wrong}.")
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
