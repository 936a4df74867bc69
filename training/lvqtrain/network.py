"""The LVQ-Capsule network: a convolutional stem, then capsule layers."""

import math
from typing import NamedTuple, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from lvqserve.settings import Settings
from lvqtrain.capsules import GridConvolutions, LVQCapsule, Measure

QUIET = 0.01
"""Added to a channel's mean before its logarithm is taken."""


class Convolution(Settings):
    """One convolution of the stem."""

    filters: PositiveInt
    kernel: PositiveInt = 3
    stride: PositiveInt = 1
    linear: bool = False
    """Leave out batch norm and ReLU."""
    dropout: float = Field(0, ge=0, lt=1)


class CapsuleLayer(Settings):
    """One capsule layer."""

    capsules: PositiveInt | None = None
    """A square number. The last layer leaves it out, and has one capsule a class."""
    transformation: tuple[PositiveInt, ...] = ()
    """The filters of linear 3x3 convolutions over the grid of inputs."""
    measure: Measure = "tangent"
    rank: PositiveInt = 8
    alpha: float = Field(0.66, ge=0, le=1)


class Architecture(Settings):
    """The stem's last channel becomes the first dissimilarity; the others are the signal."""

    stem: tuple[Convolution, ...] = Field(min_length=1)
    layers: tuple[CapsuleLayer, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.layers[0].transformation:
            raise ValueError("the first capsule layer takes no transformation: extend the stem")
        if self.layers[-1].capsules is not None:
            raise ValueError("the last layer has one capsule a class: leave `capsules` out")
        if any(
            not x.capsules or math.isqrt(x.capsules) ** 2 != x.capsules for x in self.layers[:-1]
        ):
            raise ValueError("each layer but the last needs a square number of `capsules`")
        features = self.stem[-1].filters - 1
        for layer in self.layers:
            features = (features, *layer.transformation)[-1]
            if layer.rank >= features:
                raise ValueError(f"rank {layer.rank} must be below the signal's length, {features}")
        return self


class Output(NamedTuple):
    """What the network makes of a batch."""

    dissimilarity: Tensor
    """[batch, class]: the last capsule layer's output."""
    descriptor: Tensor
    """[batch, n]: what novelty is measured on. It carries no gradient."""


class Stem(nn.Module):
    """Pixel scaling and convolutions."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, convolutions: tuple[Convolution, ...], channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("deviation", torch.ones(channels))
        self.steps = nn.ModuleList()
        for c in convolutions:
            self.steps.append(
                nn.Conv2d(channels, c.filters, c.kernel, c.stride, c.kernel // 2, bias=c.linear)
            )
            if not c.linear:
                self.steps.extend([nn.BatchNorm2d(c.filters), nn.ReLU(inplace=True)])
            if c.dropout:
                self.steps.append(nn.Dropout(c.dropout))
            channels = c.filters

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """From [batch, height, width, channel] in 0..255: the last map, and its descriptor.

        That is the logarithm of each channel's mean after each ReLU. A rare feature that fires
        then stands out as much as a common one that is missing.
        """
        x = ((pixels - self.mean) / self.deviation).permute(0, 3, 1, 2)
        means = []
        for step in self.steps:
            x = step(x)
            if isinstance(step, nn.ReLU):
                means.append((x.detach().mean((2, 3)) + QUIET).log())
        return x, means


class LVQCapsuleNetwork(nn.Module):
    """Takes images [batch, height, width, channel] of any size, with values in 0..255."""

    def __init__(self, architecture: Architecture, channels: int, classes: int) -> None:
        super().__init__()
        self.stem = Stem(architecture.stem, channels)
        self.layers = nn.ModuleList()
        features, inputs = architecture.stem[-1].filters - 1, 0
        for layer in architecture.layers:
            widths = [features, *layer.transformation]
            grid = GridConvolutions(math.isqrt(inputs), widths) if layer.transformation else None
            features, inputs = widths[-1], layer.capsules or classes
            self.layers.append(
                LVQCapsule(
                    features,
                    inputs,
                    measure=layer.measure,
                    rank=layer.rank,
                    alpha=layer.alpha,
                    transformation=grid,
                )
            )

    def forward(self, pixels: Tensor) -> Output:
        x, descriptor = self.stem(pixels)
        x = x.flatten(2).mT
        v, d = x[..., :-1], x[..., -1].relu()
        for layer in self.layers:
            v, d = layer(v, d)
            descriptor.append(d.detach())
        return Output(d, torch.cat(descriptor, dim=1))
