"""How torch's threads wait, by the cores that other processes leave them."""

import os
import threading
import types

import pytest
import torch

from offline_rl.fast import openmp

pytestmark = pytest.mark.skipif(openmp._library() is None, reason="needs GNU OpenMP")


def test_one_thread_gives_the_others_back_even_after_an_error():
    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    with pytest.raises(KeyError), openmp.one_thread():
        inside = torch.get_num_threads()
        raise KeyError
    after = torch.get_num_threads()
    torch.set_num_threads(usual)
    assert (inside, after) == (1, 3)


def test_threads_stop_spinning_only_while_cores_are_short(monkeypatch):
    machine = types.SimpleNamespace(now=0.0, ours=0.0, idle=0.0)
    clocks = types.SimpleNamespace(monotonic=lambda: machine.now, process_time=lambda: machine.ours)
    monkeypatch.setattr(openmp, "time", clocks)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    monkeypatch.setattr(
        openmp.psutil,
        "cpu_times",
        lambda percpu: [types.SimpleNamespace(idle=machine.idle, iowait=0)],
    )
    others = set(threading.enumerate())
    spin_control = openmp.SpinControl(threads=4)

    def after_a_second(ours, idle):
        machine.now, machine.ours, machine.idle = (
            machine.now + 1,
            machine.ours + ours,
            machine.idle + idle,
        )
        spin_control.adapt()
        return spin_control._resume_spinning is not None, openmp._works_alone

    assert after_a_second(ours=3.9, idle=0) == (False, False)
    assert after_a_second(ours=3, idle=0) == (True, False)
    assert after_a_second(ours=1, idle=0) == (True, True)
    assert after_a_second(ours=1, idle=3) == (False, False)
    assert after_a_second(ours=1, idle=0) == (True, True)
    spin_control.close()
    assert not openmp._works_alone
    for holder in set(threading.enumerate()) - others:
        holder.join(10)
        assert not holder.is_alive()
