"""The MLP that skips zeros, against torch's layers in double precision."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from offline_rl.models import sparse
from offline_rl.models.dense import dense


def random_case(seed):
    """Sizes on both sides of each of the kernel's block sizes."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    width = int(rng.choice([1, 7, 17, 63, 64, 65, 128, 200]))
    hidden = [int(size) for size in rng.choice([128, 129, 200, 256], rng.integers(1, 4))]
    outputs = int(rng.choice([0, 1, 6, 63, 64, 100, 130]))
    rows = [(32,), (33,), (257,), (600,), (3, 21)][rng.integers(5)]
    network = dense(width, hidden, outputs, layer_norm=bool(rng.integers(2)))
    return network, torch.randn(*rows, 2 * width)[..., ::2].requires_grad_()


def results(network, features):
    outputs = network(features)
    weights = torch.linspace(-1, 1, outputs.numel()).view(outputs.shape)
    return outputs, *torch.autograd.grad(
        (weights * outputs).sum(), [features, *network.parameters()]
    )


@pytest.fixture
def threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)


@pytest.mark.parametrize("seed", range(40))
def test_values_and_gradients_are_torch_s(seed):
    network, features = random_case(seed)
    calls = []
    with sparse.enabled(calls):
        ours = results(network, features)
        with torch.no_grad():
            assert torch.equal(network(features), ours[0])
    assert calls
    expected = results(copy.deepcopy(network).double(), features.double())
    for found, wanted in zip(ours, expected, strict=True):
        # A sum that rounds to the other side of a ReLU's corner changes a few rows.
        assert (found - wanted).abs().mean() <= 1e-3 * wanted.abs().mean() + 1e-6
    torch.testing.assert_close(ours[0], expected[0].float(), atol=1e-4, rtol=1e-4)


def test_the_number_of_threads_changes_no_bit(threads):
    torch.manual_seed(0)
    network, features = dense(130, (256, 200), 6), torch.randn(300, 130, requires_grad=True)
    found = []
    for count in (1, 2, 5):
        threads(count)
        with sparse.enabled():
            found.append(results(network, features))
    for other in found[1:]:
        assert all(map(torch.equal, found[0], other))


def test_a_loss_may_differentiate_a_gradient_or_use_function_transforms():
    network, features = dense(5, (128, 128), 1), torch.randn(40, 5, requires_grad=True)

    def penalty_gradients():
        (slope,) = torch.autograd.grad(network(features).sum(), features, create_graph=True)
        weights = [layer.weight for layer in network if isinstance(layer, nn.Linear)]
        return *torch.autograd.grad(slope.square().sum(), weights), torch.func.grad(total)(features)

    def total(rows):
        return network(rows).sum()

    with sparse.enabled():
        ours = penalty_gradients()
    torch.testing.assert_close(ours, penalty_gradients())


def test_nan_is_not_lost_and_a_wrong_width_is_refused():
    network, features = dense(5, (128, 128), 1), torch.randn(40, 5)
    features[3, 2] = torch.nan
    with sparse.enabled():
        assert network(features).isnan().nonzero().tolist() == [[3, 0]]
        with pytest.raises(RuntimeError, match="cannot take 6 float32 inputs"):
            network(torch.randn(40, 6))


@pytest.mark.parametrize(
    "edit",
    [
        lambda layers: layers.append(nn.Tanh()),
        lambda layers: layers.insert(2, nn.Tanh()),
        lambda layers: layers[:-1],
        lambda layers: layers[:-1].extend([nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, 1)]),
        lambda layers: layers[:-1].append(nn.Linear(128, 1, bias=False)),
        lambda layers: layers[2].register_forward_hook(lambda *call: 2 * call[2]) and layers,
        lambda layers: nn.utils.spectral_norm(layers[2]).eval() and layers,
    ],
)
def test_an_algorithm_may_change_the_layers(edit):
    torch.manual_seed(0)
    network, features = edit(dense(5, (128, 128), 1)), torch.randn(40, 5, requires_grad=True)
    with sparse.enabled():
        ours = results(network, features)
        jacobian = torch.autograd.functional.jacobian(
            lambda rows: network(rows).sum(1), features, vectorize=True
        )
    torch.testing.assert_close(ours, results(network, features), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        jacobian.sum(0), torch.autograd.grad(network(features).sum(), features)[0]
    )
