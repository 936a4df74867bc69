"""Prometheus metrics, summed over the workers. No label holds anything that a client chose."""

import os
from collections.abc import Iterable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from lvqserve.classifier import Classifier
from lvqserve.prediction import Prediction

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
BATCH_SIZES = [2**power for power in range(11)]
P_VALUES = (0.001, 0.01, 0.05, *(tenths / 10 for tenths in range(1, 11)))


class Monitor:
    def __init__(self, classifier: Classifier) -> None:
        self._registry = registry = CollectorRegistry()
        latency = Histogram(
            "lvqserve_request_duration_seconds",
            "From a request's headers to its answer.",
            ["route", "code"],
            buckets=SECONDS,
            registry=registry,
        )
        answers = Counter(
            "lvqserve_answers",
            "Images by status and nearest class.",
            ["status", "best_class"],
            registry=registry,
        )
        self._latency, self._answers = cache(latency.labels), cache(answers.labels)
        self._batch_size = Histogram(
            "lvqserve_batch_size", "Images run together.", buckets=BATCH_SIZES, registry=registry
        )
        self._p_value = Histogram(
            "lvqserve_p_value",
            "Uniform while images are like those that the model was calibrated on.",
            buckets=P_VALUES,
            registry=registry,
        )
        Gauge(
            "lvqserve_model_info",
            "The model in use.",
            ["sha256", "device"],
            registry=registry,
            multiprocess_mode="max",
        ).labels(classifier.file.sha256, classifier.device).set(1)

    def request(self, route: str, status: int, seconds: float) -> None:
        self._latency(route, status).observe(seconds)

    def batch(self, size: int, p_values: Iterable[float]) -> None:
        self._batch_size.observe(size)
        for p_value in p_values:
            self._p_value.observe(p_value)

    def answered(self, predictions: list[Prediction]) -> None:
        self.batch(len(predictions), (answer.p_value for answer in predictions))
        for answer in predictions:
            self._answers(answer.status, answer.best_class).inc()

    def unreadable(self) -> None:
        self._answers("error", "").inc()

    def exposition(self) -> bytes:
        registry = self._registry
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            MultiProcessCollector(registry := CollectorRegistry())
        return generate_latest(registry)
