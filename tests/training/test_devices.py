import pytest
import torch
from helpers import train

import offline_rl as orl
from offline_rl.training import devices


def test_cudnn_is_held_to_fp32_only_while_training(log, tmp_path):
    def precisions(record=None):
        seen.append(
            (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision)
        )

    seen = []
    precisions()
    train(orl.BC(), orl.read(log), tmp_path / "run", callback=precisions)
    precisions()
    assert seen == [("tf32", "tf32"), ("ieee", "ieee"), ("tf32", "tf32")]


def test_a_gpu_s_number_is_kept_or_refused(log, tmp_path, monkeypatch):
    with pytest.raises(orl.UserError, match="CUDA_VISIBLE_DEVICES"):
        train(orl.BC(), orl.read(log), tmp_path / "run", device="cuda:1", num_learners=2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert devices.local_device("cuda:1") == torch.device("cuda", 1)
    with pytest.raises(orl.UserError, match="only cuda:0 to cuda:1"):
        devices.local_device("cuda:2")


def test_a_run_leaves_export_and_cudnn_s_flags_working(log, tmp_path):
    def export(record):
        with torch.backends.cudnn.flags(enabled=False):
            orl.export(tmp_path / "run", tmp_path / "policy.pt2")

    policy = train(orl.BC(), orl.read(log), tmp_path / "run", callback=export).policy
    (action,) = torch.export.load(tmp_path / "policy.pt2").module()(torch.ones(1, 2).long())
    assert action.item() == policy.act([1, 1]) and torch.backends.cudnn.allow_tf32
