import numpy as np
import pytest
import torch
from PIL import Image

from offline_rl.connectors import Resize


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("before", "after"), [((84, 84), (64, 64)), ((21, 16), (9, 30)), ((8, 50), (77, 2))]
)
def test_many_pictures_are_resized_as_single_ones_are(before, after, layout, antialias):
    pictures = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (40, 3, *before), "u1"))
    resize = Resize(*after, antialias=antialias)
    alone = torch.cat([resize(picture[None]) for picture in pictures])
    gaps = (resize(pictures.contiguous(memory_format=layout)).int() - alone).abs()
    assert gaps.max() <= 1 and gaps.float().mean() < 1e-3


def test_a_cameras_picture_is_resized_as_pillow_does_it():
    picture = np.random.default_rng(0).integers(0, 256, (480, 640, 3), "u1")
    ours = Resize(96, 128)(torch.from_numpy(picture).permute(2, 0, 1)[None])[0].permute(1, 2, 0)
    theirs = np.array(Image.fromarray(picture).resize((128, 96), Image.Resampling.BILINEAR))
    assert np.abs(ours.numpy().astype(int) - theirs).max() <= 1


def test_a_thin_line_never_vanishes():
    pictures = torch.zeros(64, 1, 48, 640, dtype=torch.uint8)
    for position in range(64):
        pictures[position, :, :, 100 + position : 103 + position] = 255
    assert Resize(96)(pictures).amax((1, 2, 3)).min() > 50
    assert Resize(96, antialias=False)(pictures).amax((1, 2, 3)).min() == 0
