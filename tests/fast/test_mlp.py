"""The MLP that skips zeros, against torch's layers in double precision."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from offline_rl.core.specs import Space, Spec
from offline_rl.fast import mlp as fast_mlp
from offline_rl.fast import modules, sparse
from offline_rl.models.config import Model
from offline_rl.models.mlp import mlp
from offline_rl.models.networks import NetworkFactory


def sped_up(network):
    return modules.using(fast_mlp.forwards(network))


@pytest.fixture
def calls(monkeypatch):
    made, real = [], sparse.mlp
    monkeypatch.setattr(sparse, "mlp", lambda *a, **k: made.append(len(a[1])) or real(*a, **k))
    return made


def random_case(seed):
    """Sizes on both sides of each of the kernel's block sizes."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    width = int(rng.choice([1, 7, 17, 63, 64, 65, 128, 200]))
    hidden = [int(size) for size in rng.choice([128, 129, 200, 256], rng.integers(1, 4))]
    outputs = int(rng.choice([0, 1, 6, 63, 64, 100, 130]))
    rows = [(32,), (33,), (257,), (600,), (3, 21)][rng.integers(5)]
    network = mlp(width, hidden, outputs, layer_norm=bool(rng.integers(2)))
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
def test_values_and_gradients_are_torch_s(seed, calls):
    network, features = random_case(seed)
    with sped_up(network):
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
    network, features = mlp(130, (256, 200), 6), torch.randn(300, 130, requires_grad=True)
    found = []
    for count in (1, 2, 5):
        threads(count)
        with sped_up(network):
            found.append(results(network, features))
    for other in found[1:]:
        assert all(map(torch.equal, found[0], other))


def test_a_loss_may_differentiate_a_gradient_or_use_function_transforms():
    network, features = mlp(5, (128, 128), 1), torch.randn(40, 5, requires_grad=True)

    def penalty_gradients():
        (slope,) = torch.autograd.grad(network(features).sum(), features, create_graph=True)
        weights = [layer.weight for layer in network if isinstance(layer, nn.Linear)]
        return *torch.autograd.grad(slope.square().sum(), weights), torch.func.grad(total)(features)

    def total(rows):
        return network(rows).sum()

    with sped_up(network):
        ours = penalty_gradients()
    torch.testing.assert_close(ours, penalty_gradients())


def test_nan_is_not_lost_and_a_wrong_width_is_refused():
    network, features = mlp(5, (128, 128), 1), torch.randn(40, 5)
    features[3, 2] = torch.nan
    with sped_up(network):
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
    network, features = edit(mlp(5, (128, 128), 1)), torch.randn(40, 5, requires_grad=True)
    with sped_up(network):
        ours = results(network, features)
        jacobian = torch.autograd.functional.jacobian(
            lambda rows: network(rows).sum(1), features, vectorize=True
        )
    torch.testing.assert_close(ours, results(network, features), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        jacobian.sum(0), torch.autograd.grad(network(features).sum(), features)[0]
    )


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_network_s_head_joins_its_mlp_unless_something_looks_between_them(calls, has_hook):
    actions = {"action": Space.of(True, (), "int64", 0, 2)}
    network = NetworkFactory(Model(), {"obs": Spec((5,), "float32")}, actions).value()
    batch, seen = {"obs": torch.randn(40, 5)}, []
    if has_hook:
        network.trunk.register_forward_hook(lambda *call: seen.append(call[2].shape))
    with sped_up(network):
        values, features = network(batch), network.trunk(batch)
    assert calls == [4 if has_hook else 6, 4] and set(seen) <= {(40, 256)}
    torch.testing.assert_close((values, features), (network(batch), network.trunk(batch)))
    assert not any("forward" in vars(module) for module in network.modules())
