"""The LVQ-Capsule layer: Algorithm 1 of the paper.

Shapes: b batch, i input, j prototype, n feature.
"""

from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

from lvqtrain.measures import RestrictedTangentDistance, TangentDistance

Measure = Literal["tangent", "restricted_tangent"]
MEASURES = {"tangent": TangentDistance, "restricted_tangent": RestrictedTangentDistance}


class LVQCapsule(nn.Module):
    """A layer of capsules, each with one prototype.

    It maps signals [batch, input, n] and their dissimilarities [batch, input], which are never
    negative, to signals [batch, capsule, features] and dissimilarities [batch, capsule]. The
    number of inputs is free. Any optimiser trains it.

    Args:
        features: The length of a signal after `transformation`.
        capsules: The number of outputs.
        measure: The distance between a signal and a prototype.
        rank: The number of tangent directions of each prototype.
        alpha: The weight of this layer's distance against the incoming dissimilarity.
        transformation: Any module on the signals, [batch, input, n] to [batch, input, features].
    """

    def __init__(
        self,
        features: int,
        capsules: int,
        *,
        measure: Measure = "tangent",
        rank: int = 8,
        alpha: float = 0.66,
        transformation: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if measure not in MEASURES:
            raise ValueError(f"measure must be one of {', '.join(MEASURES)}, got {measure!r}")
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be from 0 to 1, got {alpha}")
        self.alpha = alpha
        self.transformation = nn.Identity() if transformation is None else transformation
        self.distance = MEASURES[measure](features, capsules, rank)

    def forward(self, v_bin: Tensor, d_bi: Tensor) -> tuple[Tensor, Tensor]:
        v_bin = self.transformation(v_bin)
        d_bij = self.measuring(v_bin, d_bi)
        # With one prototype a capsule, competition has nothing to decide.
        return self.routing(v_bin, d_bij)

    def measuring(self, v_bin: Tensor, d_bi: Tensor) -> Tensor:
        """Blend each input's dissimilarity with its distance from each prototype."""
        distance_bij: Tensor = self.distance(v_bin)
        return (1 - self.alpha) * d_bi.unsqueeze(-1) + self.alpha * distance_bij

    def routing(self, v_bin: Tensor, d_bij: Tensor) -> tuple[Tensor, Tensor]:
        """Each prototype's expected signal and dissimilarity. The softmax runs over the inputs."""
        p_bij = (-d_bij).softmax(dim=1)
        return p_bij.mT.to(v_bin.dtype) @ v_bin, (p_bij * d_bij).sum(dim=1)


class GridConvolutions(nn.Module):
    """The paper's transformation: linear 3x3 convolutions over inputs laid out as a square."""

    def __init__(self, side: int, widths: list[int]) -> None:
        super().__init__()
        self.side = side
        self.convolutions = nn.Sequential(
            *(nn.Conv2d(a, b, 3, padding=1) for a, b in pairwise(widths))
        )

    def forward(self, v_bin: Tensor) -> Tensor:
        grid: Tensor = self.convolutions(v_bin.mT.unflatten(-1, (self.side, self.side)))
        return grid.flatten(2).mT
