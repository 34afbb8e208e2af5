"""What was stored without antialiasing goes on being resized that way."""

import json

import numpy as np
import torch
from helpers import train

import offline_rl as orl
from offline_rl.connectors import Resize

PICTURES = np.random.default_rng(0).integers(0, 256, (40, 48, 48, 3), "u1")
PLAIN = Resize(16, antialias=False)


def data():
    return orl.from_arrays(PICTURES, np.arange(40) % 2, episode_id=np.arange(40) // 10)


def resizes_of(policy):
    return [each for each in policy._actor.chain.connectors if isinstance(each, Resize)]


def test_prepared_data_that_does_not_say_was_not_antialiased(tmp_path):
    orl.prepare(data(), tmp_path / "prepared", connectors=[PLAIN])
    file = tmp_path / "prepared" / "prepared.json"
    manifest = json.loads(file.read_text())
    del manifest["connectors"][0]["fields"]["antialias"]
    file.write_text(json.dumps(manifest))
    prepared = orl.read(tmp_path / "prepared")
    expected = PLAIN(torch.from_numpy(PICTURES[:10]).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    assert np.array_equal(prepared[0].obs, expected)
    for number, chain in enumerate([None, [Resize(16)]]):
        result = train(orl.BC(), prepared, tmp_path / f"{number}", connectors=chain, steps=1)
        assert resizes_of(result.policy) == [PLAIN]


def test_a_resumed_run_resizes_as_it_began(tmp_path):
    train(orl.BC(), data(), tmp_path, connectors=[PLAIN], steps=1)
    result = train(orl.BC(), data(), tmp_path, connectors=[Resize(16)], steps=2, resume=True)
    assert resizes_of(result.policy) == [PLAIN]
