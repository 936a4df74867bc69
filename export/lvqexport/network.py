"""The whole network as one graph, from uint8 pixels to the verdict."""

import copy
import math

import numpy as np
import onnx
import torch
from torch import nn

from lvqexport.capsules import capsule, signals
from lvqexport.graph import Graph
from lvqexport.verdict import verdict
from lvqserve.model_file import VERDICT_OUTPUTS
from lvqtrain import Checkpoint, LVQCapsule
from lvqtrain.network import QUIET, Stem


@torch.no_grad()
def build_graph(checkpoint: Checkpoint) -> onnx.ModelProto:
    """The graph, with neutral values where calibration will write its own."""
    network = copy.deepcopy(checkpoint.network).cpu().eval()
    state = checkpoint.state
    pixels = torch.zeros(1, *state.preparation.shape)
    classes, entries = (tensor.shape[1] for tensor in network(pixels))
    network.double()  # Constants are folded at full precision.

    g = Graph()
    shape: list[int | str] = ["batch", "height", "width", state.preparation.channels]
    image = g.input("image", onnx.TensorProto.UINT8, shape, "Prepared pixels, 0..255")
    with g.scope("stem"):
        x, descriptor = stem(g, network.stem, image)
    with g.scope("split"):
        features = state.recipe.network.stem[-1].filters - 1
        v = signals(g, g.op("Slice", "signal_map", x, [0], [features], [1]))
        heat = g.op(
            "Relu",
            "d_map",
            g.op("Gather", "last_channel", x, g.constant("last", features, np.int64), axis=1),
        )
    sides: list[int | str] = ["map_height", "map_width"]
    for number, layer in enumerate(network.layers, 1):
        assert isinstance(layer, LVQCapsule)
        name, last = f"caps{number}", number == len(network.layers)
        heat = g.output(f"{name}_heat_map", heat, ["batch", *sides], "Input dissimilarities")
        with g.scope(name):
            v, d = capsule(g, layer, v, g.op("Reshape", "d_in", heat, [0, -1, 1]), last=last)
            if not last:
                sides = [math.isqrt(len(layer.distance.prototypes))] * 2
                heat = g.op("Reshape", "d_map", d, [0, *sides])
                descriptor.append(d)

    d = g.output("dissimilarity", d, ["batch", classes], "The last layer's output; 0 at best")
    joined = g.op("Concat", "joined", *descriptor, d, axis=1)
    joined = g.output("descriptor", joined, ["batch", entries], "What novelty is measured on")
    verdict(g, d, joined, classes, entries, state.recipe.outliers)
    return g.model("LVQ-Capsule network", (*VERDICT_OUTPUTS, "descriptor"))


def stem(g: Graph, module: Stem, image: str) -> tuple[str, list[str]]:
    """The last feature map, and the stem's part of the descriptor."""
    x = g.op("Cast", "pixels", image, to=onnx.TensorProto.FLOAT)
    x = g.op("Transpose", "channels_first", x, perm=[0, 3, 1, 2])
    # The mean cannot go into a bias, since zero padding comes after it. The deviation can.
    x = g.op("Sub", "centred", x, module.mean.view(-1, 1, 1))
    steps, means = list(module.steps), []
    convolutions = [(at, step) for at, step in enumerate(steps) if isinstance(step, nn.Conv2d)]
    for number, (at, conv) in enumerate(convolutions, 1):
        weight = conv.weight / module.deviation.view(-1, 1, 1) if number == 1 else conv.weight
        bias, norm = conv.bias, steps[at + 1] if conv.bias is None else None
        if isinstance(norm, nn.BatchNorm2d):
            assert norm.running_mean is not None
            assert norm.running_var is not None
            gain = norm.weight / (norm.running_var + norm.eps).sqrt()
            weight, bias = weight * gain.view(-1, 1, 1, 1), norm.bias - gain * norm.running_mean
        x = g.op(
            "Conv", f"conv{number}", x, weight, bias, pads=conv.padding * 2, strides=conv.stride
        )
        if norm:
            x = g.op("Relu", f"relu{number}", x)
            means.append(g.op("GlobalAveragePool", f"mean{number}", x))
    if not means:
        return x, []
    joined = g.op("Flatten", "means", g.op("Concat", "all_means", *means, axis=1))
    return x, [g.op("Log", "log_means", g.op("Add", "quiet_means", joined, QUIET))]
