"""Streams of work, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from lvqserve.runtime import usable_cores

T = TypeVar("T")
U = TypeVar("U")

MOST_THREADS = 8
"""Past this, threads only queue for the interpreter lock."""


def chunked(items: Iterable[T], size: int) -> Iterator[list[T]]:
    stream = iter(items)
    while chunk := list(islice(stream, size)):
        yield chunk


def map_in_threads(work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Like `map`, on every core, and reading only a little ahead of the results."""
    threads = min(usable_cores(), MOST_THREADS)
    pool = ThreadPoolExecutor(threads)
    running: deque[Future[U]] = deque()
    try:
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
