"""The LVQ-Capsule layer as ONNX operators, mirroring `lvqtrain.capsules` name for name.

Shapes: b batch, i input, j prototype, n feature, r tangent direction.
"""

import torch
from torch import nn

from lvqexport.graph import Graph
from lvqtrain.capsules import GridConvolutions, LVQCapsule
from lvqtrain.measures import SMALLEST_SQUARE, RestrictedTangentDistance


def capsule(g: Graph, layer: LVQCapsule, v_bin: str, d_bi1: str, *, last: bool) -> tuple[str, str]:
    """Signals [b, j, n] and dissimilarities [b, j]. The last layer's signals are not computed."""
    with g.scope("transformation"):
        v_bin = transformation(g, layer.transformation, v_bin)
    with g.scope("measuring"):
        d_bji = measuring(g, layer, v_bin, d_bi1)
    with g.scope("routing"):
        return routing(g, v_bin, d_bji, last=last)


def transformation(g: Graph, module: nn.Module, v_bin: str) -> str:
    if not isinstance(module, GridConvolutions):
        return v_bin
    x = g.op("Transpose", "features_first", v_bin, perm=[0, 2, 1])
    x = g.op("Reshape", "grid", x, [0, 0, module.side, module.side])
    for at, conv in enumerate(module.convolutions, 1):
        x = g.op("Conv", f"conv{at}", x, conv.weight, conv.bias, pads=[1] * 4)
    return signals(g, x)


def signals(g: Graph, map_bnhw: str) -> str:
    """One signal for each position of a feature map."""
    return g.op(
        "Transpose", "v", g.op("Reshape", "positions", map_bnhw, [0, 0, -1]), perm=[0, 2, 1]
    )


def measuring(g: Graph, layer: LVQCapsule, v_bin: str, d_bi1: str) -> str:
    """``(1 - alpha) d + alpha distance``, as [b, j, i]: routing then sums along the last axis."""
    measure = layer.distance
    w_jn, bases_jnr = measure.prototypes, measure.bases()
    offset_jr = torch.einsum("jn,jnr->jr", w_jn, bases_jnr)

    cross = g.op(
        "MatMul", "minus_2_v.w", v_bin, g.constant("prototypes_times_minus_2", -2 * w_jn.T)
    )
    cross = g.op("Add", "plus_w.w", cross, (w_jn * w_jn).sum(-1))
    square = g.op("Add", "e.e", cross, g.op("ReduceSumSquare", "v.v", v_bin, [2]))

    bases = g.constant("tangent_bases", bases_jnr.permute(1, 0, 2).flatten(1))
    t = g.op("Add", "v.W_minus_w.W", g.op("MatMul", "v.W", v_bin, bases), -offset_jr.flatten())
    t = g.op("Reshape", "t", t, [0, 0, *offset_jr.shape])
    if isinstance(measure, RestrictedTangentDistance):
        reach = measure.bounds.abs()
        c = g.op(
            "Max", "c", g.op("Min", "t_to_upper_bounds", t, g.constant("bounds", reach)), -reach
        )
        rest = g.op("Sub", "2t_minus_c", g.op("Add", "2t", t, t), c)
        explained = g.op("ReduceSum", "explained", g.op("Mul", "c(2t-c)", c, rest), [3], keepdims=0)
    else:
        explained = g.op("ReduceSumSquare", "explained", t, [3], keepdims=0)

    square = g.op(
        "Clip", "squared_distance", g.op("Sub", "unexplained", square, explained), SMALLEST_SQUARE
    )
    new = g.op("Mul", "alpha_distance", g.op("Sqrt", "distance", square), layer.alpha)
    d_bij = g.op("Add", "blend", new, g.op("Mul", "decayed_d", d_bi1, 1 - layer.alpha))
    return g.op("Transpose", "d_hat", d_bij, perm=[0, 2, 1])


def routing(g: Graph, v_bin: str, d_bji: str, *, last: bool) -> tuple[str, str]:
    p_bji = g.op("Softmax", "p", g.op("Neg", "minus_d_hat", d_bji), axis=2)
    d_bj = g.op("ReduceSum", "d", g.op("Mul", "p_d_hat", p_bji, d_bji), [2], keepdims=0)
    return "" if last else g.op("MatMul", "v", p_bji, v_bin), d_bj
