"""ONNX Runtime on a device that is known to work."""

import ctypes
import math
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from lvqserve.errors import ImageError, LvqError, install_line
from lvqserve.model_file import ModelFile

Device = Literal["auto", "cuda", "cpu"]
Outputs = dict[str, NDArray[np.float32]]

CUDA = "CUDAExecutionProvider"
# The default search takes hundreds of milliseconds for each new shape, and TF32 moves results
# away from the ones that were calibrated.
CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}
PIXELS_A_RUN = {"cpu": 2**14, "cuda": 2**20}
"""Larger batches are run in parts: memory stays bounded, and a CPU stays within its cache."""


class _NoCudaError(Exception):
    """The cause and the remedy."""


class Runtime:
    """A warm session. Each run uses one core, and any number of threads may run at once.

    Attributes:
        device: `cuda` or `cpu`.
        why_not_cuda: Under `auto`, the reason that the CPU was taken.
    """

    def __init__(self, model: ModelFile, device: str = "auto") -> None:
        check_device(device)
        self.device, self.why_not_cuda = "cpu", ""
        if device != "cpu":
            try:
                self.session, self.device = _start_cuda(model), "cuda"
                return
            except _NoCudaError as reason:
                if device == "cuda":
                    raise LvqError(f"CUDA was asked for, but {reason}, or use the CPU") from reason
                self.why_not_cuda = str(reason).partition(":")[0]
        try:
            self.session = _start(model, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise LvqError(f"{model.name} is damaged: {error}") from error

    def run(self, pixels: NDArray[np.uint8], names: Sequence[str]) -> Outputs:
        """The named outputs for prepared images, [batch, height, width, channel]."""
        self.check_size(*pixels.shape[1:3])
        step = math.ceil(PIXELS_A_RUN[self.device] / (pixels.shape[1] * pixels.shape[2]))
        parts = [
            self.session.run(list(names), {"image": pixels[start : start + step]})
            for start in range(0, len(pixels), step)
        ]
        return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))

    def check_size(self, height: int, width: int) -> None:
        """Most graphs take any size, but CapsNet's has a matrix for each position."""
        wanted = self._size
        if isinstance(wanted[0], int) and wanted != [height, width]:
            raise ImageError(
                f"this model takes only {wanted[0]}x{wanted[1]} pixels, not {height}x{width}"
            )

    @cached_property
    def _size(self) -> list[int | str]:
        return list(self.session.get_inputs()[0].shape[1:3])

    def describe(self) -> str:
        return f"{self.device} ({self.why_not_cuda})" if self.why_not_cuda else self.device


def check_device(device: str) -> None:
    if device not in get_args(Device):
        raise LvqError(f"the device must be auto, cuda or cpu, got {device!r}")


def usable_cores() -> int:
    """The cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def _start(model: ModelFile, providers: list[object]) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False  # It would keep a plan for every shape that it has seen.
    options.log_severity_level = 4  # Failures are raised, and so need no log line.
    session = onnxruntime.InferenceSession(model.content, options, providers, enable_fallback=False)
    session.run(None, {"image": np.zeros((1, *model.card.preparation.shape), np.uint8)})
    return session


def _start_cuda(model: ModelFile) -> onnxruntime.InferenceSession:
    if not _gpu_count():
        raise _NoCudaError(
            "no NVIDIA GPU with a driver was found: check that `nvidia-smi` lists one and that "
            "CUDA_VISIBLE_DEVICES allows it"
        )
    if CUDA not in onnxruntime.get_available_providers():
        raise _NoCudaError(
            "this ONNX Runtime is built without CUDA: uninstall onnxruntime and reinstall "
            "onnxruntime-gpu"
        )
    remedy = f"get CUDA 13 and cuDNN 9 with {install_line('gpu')}"
    try:
        onnxruntime.preload_dlls()
        session = _start(model, [(CUDA, CUDA_OPTIONS)])
    except Exception as error:
        raise _NoCudaError(f"the GPU failed to run the model: {error}; {remedy}") from error
    # Without its libraries, the provider gives way to the CPU and raises nothing.
    if session.get_providers()[0] != CUDA:
        raise _NoCudaError(f"the CUDA libraries did not load: {remedy}")
    return session


def _gpu_count() -> int:
    """Ask the driver itself, since ONNX Runtime lists CUDA even where there is no GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value
