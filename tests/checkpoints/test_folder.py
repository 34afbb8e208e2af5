import errno
import json
import os
import shutil

import pytest
from helpers import (
    ROOT,
    assert_same_weights,
    resume,
    steps_saved,
    train,
)

import offline_rl as orl
from offline_rl.data.storage.store import Storage
from offline_rl.loader.samplers import SequenceSampler

FIXTURES = ROOT / "tests" / "fixtures"


def test_a_used_folder_is_never_overwritten_or_shared(cartpole, tmp_path):
    def intrude(record):
        with pytest.raises(orl.UserError, match="Another run is using"):
            resume(tmp_path)

    train(orl.BC(), orl.read(cartpole), tmp_path, callback=intrude)
    with pytest.raises(orl.UserError, match="--resume"):
        train(orl.BC(), orl.read(cartpole), tmp_path)
    assert steps_saved(tmp_path) == [5]


def test_a_full_disk_loses_no_checkpoint(cartpole, tmp_path, monkeypatch):
    train(orl.BC(), orl.read(cartpole), tmp_path, keep=1)
    put = Storage.put

    def fail_on_tensors(storage, path, content):
        if path.endswith("learner.safetensors"):
            raise OSError(errno.ENOSPC, "No space left on device")
        put(storage, path, content)

    monkeypatch.setattr(Storage, "put", fail_on_tensors)
    with pytest.raises(
        orl.TrainingError, match=r"No space left.*Earlier checkpoints are untouched"
    ):
        resume(tmp_path, steps=9)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000005"]


@pytest.mark.parametrize("file", ["policy.safetensors", "checkpoint.json"])
def test_a_damaged_latest_checkpoint(cartpole, tmp_path, file):
    for name in ("whole", "damaged"):
        train(orl.BC(), orl.read(cartpole), tmp_path / name, steps=6, checkpoint_every=3)
    victim = tmp_path / "damaged" / "checkpoints" / "step-00000006" / file
    victim.write_bytes(victim.read_bytes().replace(b"128", b"129", 1))
    with pytest.raises(orl.UserError, match=r"step-00000006 is damaged.*Open .*step-00000003"):
        orl.load_policy(tmp_path / "damaged")
    with pytest.warns(orl.OfflineRLWarning, match="Going on from the one at step 3"):
        resume(tmp_path / "damaged")
    assert_same_weights(tmp_path / "whole", tmp_path / "damaged")


def test_version_1_files_still_open(tmp_path, monkeypatch):
    data = orl.read(FIXTURES / "dataset-v1")
    expected = json.loads((FIXTURES / "expected-v1.json").read_text())
    episodes = list(data.episodes())
    assert [
        [len(e), e.terminated, e.truncated, float(e.rewards.sum())] for e in episodes
    ] == expected["episodes"]
    policy, episode = orl.load_policy(FIXTURES / "run-v1"), episodes[0]
    actions = [
        policy.act(obs, reward=reward)[0]
        for obs, reward in zip(episode.obs[:10], [0, *episode.rewards], strict=False)
    ]
    assert actions == pytest.approx(expected["actions"], abs=1e-5)
    # With the windows that its release sampled, it goes on exactly as it did there.
    monkeypatch.setattr(
        SequenceSampler, "_largest_shift", lambda self, steps: -steps % self._length
    )
    shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    assert resume(tmp_path / "run", data=data, steps=12).metrics["loss"] == pytest.approx(
        expected["loss_at_12"], rel=1e-3
    )


def test_a_later_checkpoint_version_is_refused(tmp_path):
    (tmp_path / "checkpoint.json").write_text('{"format": "offline-rl-checkpoint", "version": 3}')
    with pytest.raises(orl.UserError, match=r"version 3.*version 2"):
        orl.load_policy(tmp_path)
