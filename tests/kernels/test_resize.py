import numpy as np
import pytest
import torch

from offline_rl.connectors import Resize


@pytest.mark.parametrize(
    ("before", "after"), [((84, 84), (64, 64)), ((21, 16), (9, 30)), ((8, 50), (77, 1))]
)
def test_many_pictures_are_resized_as_single_ones_are(before, after):
    pictures = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (40, 3, *before), "u1"))
    alone = torch.cat([Resize(*after)(picture[None]) for picture in pictures])
    gaps = (Resize(*after)(pictures).int() - alone).abs()
    assert gaps.max() <= 1 and gaps.float().mean() < 1e-4
