"""The CNN that computes repeated windows once, against torch's convolutions."""

import numpy as np
import pytest
import torch
from torch import nn

from offline_rl.core.specs import Spec
from offline_rl.fast import modules
from offline_rl.fast.windows import forwards
from offline_rl.kernels import windows
from offline_rl.models.cnn import CNN


def sprites(rng, count, channels, height, width):
    """A still, patterned background, with one small square somewhere on each picture."""
    background = rng.integers(0, 2, (channels, height, width), dtype=np.uint8) * 90
    pictures = np.repeat(background[None], count, 0)
    for picture in pictures:
        top, left = rng.integers(height - 1), rng.integers(width - 1)
        picture[rng.integers(channels), top : top + 2, left : left + 2] = 255
    return torch.from_numpy(pictures)


def results(network, pictures):
    features = network(pictures)
    weights = torch.rand(features.shape, generator=torch.Generator().manual_seed(0))
    return features, *torch.autograd.grad((weights * features).sum(), network.parameters())


def assert_same(ours, expected):
    for found, wanted in zip(ours, expected, strict=True):
        assert (found - wanted).abs().max() <= 1e-3 * wanted.abs().max() + 1e-6


@pytest.fixture
def shared(monkeypatch):
    """For each layer that was tried, whether its windows were shared."""
    answers, find = [], windows.find_distinct

    def noting(*arguments):
        found = find(*arguments)
        answers.append(found is not None)
        return found

    monkeypatch.setattr(windows, "find_distinct", noting)
    return answers


@pytest.mark.parametrize("seed", range(20))
def test_values_and_gradients_are_torch_s(seed, shared):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    pictures = sprites(rng, rng.integers(16, 40), rng.choice([3, 4]), *rng.integers(30, 45, 2))
    if seed % 2:
        pictures = (pictures - 40.0) / 32
    convs = [(8, int(rng.integers(3, 6)), int(rng.integers(1, 3)), int(rng.integers(3)))]
    # With under 8 channels, oneDNN's own 1x1 convolution with a stride overruns its memory.
    convs += [(9, int(rng.integers(1, 4)), int(rng.integers(1, 3)), int(rng.integers(2)))] * 2
    network = CNN(Spec(tuple(pictures.shape[1:]), "float32"), convs)
    with modules.using(forwards(network)):
        ours = results(network, pictures)
    assert shared[0]
    assert_same(ours, results(network, pictures))


def test_noise_is_left_to_torch(shared):
    pictures = torch.randint(0, 256, (32, 4, 40, 40), dtype=torch.uint8)
    network = CNN(Spec((4, 40, 40), "uint8"), None)
    with modules.using(forwards(network)):
        ours = results(network, pictures)
    assert shared == [False]
    assert all(map(torch.equal, ours, results(network, pictures)))


def test_the_same_batch_gives_the_same_bits_and_bf16_is_close():
    pictures = sprites(np.random.default_rng(0), 64, 4, 60, 60)
    network = CNN(Spec((4, 60, 60), "uint8"), None)
    with modules.using(forwards(network)):
        first, again = results(network, pictures), results(network, pictures)
        with torch.autocast("cpu", torch.bfloat16):
            rounded = network(pictures)
    assert all(map(torch.equal, first, again))
    torch.testing.assert_close(rounded.float(), first[0], atol=0.01, rtol=0.02)


def test_a_loss_may_differentiate_by_the_pictures():
    pictures = sprites(np.random.default_rng(0), 16, 4, 40, 40).float().requires_grad_()
    network = CNN(Spec((4, 40, 40), "float32"), None)
    with modules.using(forwards(network)):
        ours = torch.autograd.grad(network(pictures).sum(), pictures)
    assert_same(ours, torch.autograd.grad(network(pictures).sum(), pictures))


@pytest.mark.parametrize(
    "edit",
    [
        lambda layers: layers.insert(2, nn.Tanh()),
        lambda layers: layers.insert(1, nn.GroupNorm(2, 32)),
        lambda layers: layers.append(nn.Conv2d(64, 8, (1, 2))).append(nn.ReLU()),
        lambda layers: layers[2].register_forward_hook(lambda *call: 2 * call[2]),
        lambda layers: setattr(layers[2], "dilation", (2, 2)),
    ],
)
def test_an_algorithm_may_change_the_layers(edit):
    pictures = sprites(np.random.default_rng(0), 64, 4, 84, 84)
    network = CNN(Spec((4, 84, 84), "uint8"), None)
    edit(network.layers)
    with modules.using(forwards(network)):
        ours = results(network, pictures)
    assert_same(ours, results(network, pictures))
