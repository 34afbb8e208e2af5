import numpy as np
import pytest
import torch
from helpers import joined

import offline_rl as orl
from offline_rl import connectors as c


def test_a_normaliser_merges_blocks_exactly():
    obs = np.random.default_rng(0).normal([1e4, 0, 5], [0.1, 1e-4, 0], (5000, 3)).astype(np.float32)
    data = orl.from_arrays(obs, np.arange(5000), terminated=np.arange(5000) % 50 == 49)
    found = joined(orl.batches(data, connectors=[c.NormalizeObs()], memory_budget="1MB"))["obs"]
    assert found.mean(0) == pytest.approx([0, 0, 0], abs=0.01) and found.std(0) == pytest.approx(
        [1, 1, 0], abs=1e-3
    )


@pytest.mark.parametrize("shape", [(40, 4, 9, 7), (33, 4, 84, 84), (40, 3, 8, 8)])
def test_a_batch_of_frames_is_normalised_exactly_as_each_is_alone(shape):
    generator = torch.Generator().manual_seed(0)
    frames = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    connector = c.NormalizeObs()
    stats = connector.finish(connector.summarise(frames))
    assert stats["mean"].equal(frames.double().mean(0).float())
    expected = torch.stack([(frame.float() - stats["mean"]) / 32 for frame in frames])
    for given in (frames, frames.contiguous(memory_format=torch.channels_last)):
        assert connector(given, **stats).equal(expected)
