"""Dissimilarity measures between signals and prototypes.

Shapes: b batch, i input, j prototype, n feature, r tangent direction.

With ``e = v - w`` and ``t = W'e``, all prototypes need just two matrix products, ``v w'`` and
``v W``. No tensor of shape [b, i, j, n] is ever built.
"""

import torch
from torch import Tensor, nn

SMALLEST_SQUARE = 1e-12
"""Squared distances are clamped here: rounding can make them negative, and the root has no
gradient at zero."""


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class TangentDistance(nn.Module):
    """The distance to an affine subspace: a prototype and `rank` tangent directions."""

    def __init__(self, features: int, prototypes: int, rank: int) -> None:
        super().__init__()
        if not 0 < rank < features:
            raise ValueError(f"rank must be from 1 to {features - 1} (features - 1), got {rank}")
        self.prototypes = nn.Parameter(0.1 * torch.randn(prototypes, features))
        self.tangents = nn.Parameter(torch.linalg.qr(torch.randn(prototypes, features, rank)).Q)

    def bases(self) -> Tensor:
        """The tangents made orthonormal, [j, n, r].

        Doing so inside the forward pass lets any optimiser train the layer, with no projection
        to remember after each step. Orthonormal tangents come back as they are.
        """
        tangents = _at_least_float32(self.tangents)
        upper = torch.linalg.cholesky_ex(tangents.mT @ tangents, upper=True).L
        bases: Tensor = torch.linalg.solve_triangular(upper, tangents, upper=True, left=False)
        return bases

    def explained(self, t_bijr: Tensor) -> Tensor:
        """The part of the squared distance that moving along the tangents takes away."""
        return (t_bijr * t_bijr).sum(-1)

    def forward(self, v_bin: Tensor) -> Tensor:
        """Distances [b, i, j], not squared."""
        # The subtractions below cancel, so they stay out of mixed precision.
        with torch.autocast(v_bin.device.type, enabled=False):
            w_jn, bases_jnr = _at_least_float32(self.prototypes), self.bases()
            v_bin = v_bin.to(w_jn.dtype)
            cross_bij = nn.functional.linear(v_bin, -2 * w_jn, (w_jn * w_jn).sum(-1))
            offset_jr = torch.einsum("jn,jnr->jr", w_jn, bases_jnr)
            t_bijr = nn.functional.linear(
                v_bin, bases_jnr.mT.flatten(0, 1), -offset_jr.flatten()
            ).unflatten(-1, offset_jr.shape)
            square_bij = (v_bin * v_bin).sum(-1, keepdim=True) + cross_bij - self.explained(t_bijr)
            return square_bij.clamp_min(SMALLEST_SQUARE).sqrt()


class RestrictedTangentDistance(TangentDistance):
    """The distance to an orthotope: each tangent reaches only as far as its learned bound."""

    def __init__(self, features: int, prototypes: int, rank: int) -> None:
        super().__init__(features, prototypes, rank)
        self.bounds = nn.Parameter(torch.full((prototypes, rank), 0.01))

    def explained(self, t_bijr: Tensor) -> Tensor:
        reach_jr = self.bounds.abs().to(t_bijr.dtype)
        c_bijr = t_bijr.clamp(-reach_jr, reach_jr)
        return (c_bijr * (2 * t_bijr - c_bijr)).sum(-1)
