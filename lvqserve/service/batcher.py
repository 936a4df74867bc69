"""Running together the requests that arrive together."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from lvqserve.images import Pixels
from lvqserve.prediction import Prediction, Rule

LARGEST_BATCH = 64
Predict = Callable[[list[Pixels], list[Rule]], list[Prediction]]


class Batcher:
    """There is no waiting window. An idle model starts at once, and whatever arrives while it
    runs becomes the next batch. Only decoded images get here, so none can fail another."""

    def __init__(self, predict: Predict) -> None:
        self._predict = predict
        self._thread = ThreadPoolExecutor(1, "model")
        self._waiting: deque[tuple[Pixels, Rule, asyncio.Future[Prediction]]] = deque()
        self._runner: asyncio.Task[None] | None = None

    def submit(self, pixels: Pixels, rule: Rule) -> asyncio.Future[Prediction]:
        future: asyncio.Future[Prediction] = asyncio.get_running_loop().create_future()
        self._waiting.append((pixels, rule, future))
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run())
        return future

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), LARGEST_BATCH))]
            pixels, rules = [item[0] for item in batch], [item[1] for item in batch]
            try:
                answers = await loop.run_in_executor(self._thread, self._predict, pixels, rules)
            except Exception as error:
                for *_, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (*_, future), answer in zip(batch, answers, strict=True):
                    if not future.done():
                        future.set_result(answer)
