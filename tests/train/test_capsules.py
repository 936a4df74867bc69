import numpy as np
import pytest
import torch
from torch.func import functional_call

from lvqtrain import LVQCapsule, LVQCapsuleNetwork
from lvqtrain.recipe import build_recipe

MEASURES = ["tangent", "restricted_tangent"]


def make_layer(measure):
    torch.manual_seed(0)
    layer = LVQCapsule(6, 3, measure=measure, rank=2).double()
    for weight in layer.parameters():
        weight.data = torch.randn_like(weight)
    return layer


def algorithm_1(layer, v, d):
    """The paper's loops, with the nearest point of each subspace or orthotope written out."""
    w, tangents = (x.detach().numpy() for x in (layer.distance.prototypes, layer.distance.tangents))
    v_out, d_out = np.zeros((len(v), len(w), v.shape[2])), np.zeros((len(v), len(w)))
    for b, j in np.ndindex(d_out.shape):
        basis = np.linalg.qr(tangents[j]).Q
        d_hat = []
        for signal, dissimilarity in zip(v[b], d[b], strict=True):
            theta = basis.T @ (signal - w[j])
            if hasattr(layer.distance, "bounds"):
                bounds = layer.distance.bounds[j].detach().abs().numpy()
                theta = theta.clip(-bounds, bounds)
            distance = np.linalg.norm(signal - (w[j] + basis @ theta))
            d_hat.append(0.34 * dissimilarity + 0.66 * distance)
        p = np.exp(-np.array(d_hat)) / np.exp(-np.array(d_hat)).sum()
        v_out[b, j], d_out[b, j] = p @ v[b], p @ d_hat
    return v_out, d_out


@pytest.mark.parametrize("measure", MEASURES)
def test_layer_equals_the_literal_algorithm(measure):
    layer, v, d = make_layer(measure), torch.randn(4, 5, 6).double(), torch.rand(4, 5).double()
    for actual, wanted in zip(layer(v, d), algorithm_1(layer, v.numpy(), d.numpy()), strict=True):
        np.testing.assert_allclose(actual.detach(), wanted, atol=1e-10)


@pytest.mark.parametrize("measure", MEASURES)
def test_gradients_match_finite_differences(measure):
    layer = make_layer(measure)
    names, weights = zip(*layer.named_parameters(), strict=True)
    inputs = [x.double().requires_grad_() for x in (torch.randn(2, 4, 6), torch.rand(2, 4))]

    def apply(v, d, *values):
        return functional_call(layer, dict(zip(names, values, strict=True)), (v, d))

    assert torch.autograd.gradcheck(apply, (*inputs, *weights))


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_zero_distance_has_finite_gradients(measure, dtype):
    layer = make_layer(measure).to(dtype)
    v = layer.distance.prototypes.detach()[:, None].clone().requires_grad_()
    d = layer(v, torch.zeros(3, 1, dtype=dtype))[1]
    d.sum().backward()
    assert d.diagonal().max() < 2e-3
    assert all(x.grad.isfinite().all() for x in (v, *layer.parameters()))


def test_layer_learns_under_a_plain_optimiser_and_stays_orthonormal():
    torch.manual_seed(0)
    layer = LVQCapsule(8, 2, rank=2, transformation=torch.nn.Linear(4, 8))
    labels = torch.arange(64) % 2
    v = torch.randn(64, 5, 4) + labels[:, None, None] * 2
    optimiser = torch.optim.Adam(layer.parameters(), 0.05)
    for _ in range(60):
        d = layer(v, torch.zeros(64, 5))[1]
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(-d, labels).backward()
        optimiser.step()
    bases = layer.distance.bases()
    assert (d.argmin(1) == labels).all()
    assert torch.allclose(bases.mT @ bases, torch.eye(2), atol=1e-5)


def test_distances_stay_float32_under_autocast():
    layer, v = make_layer("tangent").float(), torch.randn(2, 3, 6)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = layer.distance(v)
    assert torch.equal(mixed, layer.distance(v))


@pytest.mark.parametrize("bad", [{"rank": 6}, {"alpha": 2}, {"measure": "cosine"}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        LVQCapsule(6, 3, **{"rank": 2} | bad)


def test_paper_preset_has_the_papers_size():
    network = LVQCapsuleNetwork(build_recipe(preset="paper").network, 1, 10)
    assert sum(weight.numel() for weight in network.parameters()) == pytest.approx(
        498_000, abs=1500
    )


@pytest.mark.parametrize("measure", MEASURES)
def test_layer_runs_in_bfloat16(measure):
    layer, v, d = make_layer(measure).float(), torch.randn(2, 3, 6), torch.rand(2, 3)
    wanted = layer(v, d)[1]
    assert torch.allclose(layer.bfloat16()(v.bfloat16(), d.bfloat16())[1], wanted, atol=0.05)
