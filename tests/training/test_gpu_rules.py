"""Runs the `gpu` tests where there is no GPU, on a device that has CUDA's rules."""

import os

from helpers import ROOT, python

ENV = os.environ | {"PYTHONPATH": str(ROOT / "tests")}


def test_the_gpu_tests_pass_on_a_pretended_gpu():
    arguments = ["-p", "pretend_gpu", "--assert=plain", "-q", "-p", "no:cacheprovider"]
    # The pretended device is slow, so graphs are tried on it with only some of the algorithms.
    chosen = "not ranks and not (graphs and (BC or MARWIL or CQL) and not TD3BC)"
    arguments += ["-k", chosen, "tests/training/test_gpu.py"]
    result = python("import pytest; raise SystemExit(pytest.main())", *arguments, env=ENV, cwd=ROOT)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout


def test_the_pretended_gpu_refuses_what_cuda_does():
    code = """
        import pretend_gpu, pytest, torch
        gpu, ones = torch.pretend, torch.ones(3, device="pretend")
        assert (ones + torch.tensor(1)).tolist() == [2, 2, 2]
        pytest.raises(RuntimeError, lambda: ones + torch.ones(3)).match("same device")
        pytest.raises((RuntimeError, TypeError), ones.numpy)

        side = gpu.Stream()
        with gpu.stream(side):
            twos = 2 * ones
        pytest.raises(RuntimeError, twos.sum).match("does not wait")
        gpu.current_stream().wait_event(side.record_event())
        pytest.raises(RuntimeError, twos.sum).match("record_stream")
        twos.record_stream(gpu.current_stream())
        assert twos.sum() == 6

        gpu.set_sync_debug_mode("error")
        torch.ones(3).pin_memory().to("pretend", non_blocking=True)
        unpinned = lambda: torch.ones(3).to("pretend", non_blocking=True)
        for waits in (ones.sum().item, ones.cpu, lambda: ones[ones > 0], unpinned):
            pytest.raises(RuntimeError, waits).match("host wait")
    """
    result = python(code, env=ENV)
    assert result.returncode == 0, result.stderr
