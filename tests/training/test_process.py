"""A library call leaves the process as it found it."""

import gc
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Dropping, assert_same_weights, dataset, random_episodes, train

import offline_rl as orl
from offline_rl.core import heap

EPISODES = random_episodes(0, count=20, shape=(4,))


def settings_of_the_process():
    gc.collect()
    return (
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        gc.isenabled(),
        torch.backends.cudnn.allow_tf32,
        resource.getrlimit(resource.RLIMIT_NOFILE),
        heap.keeping_freed_memory.is_active,
    )


def test_training_on_mapped_data_changes_no_setting_for_good(tmp_path, frame_files):
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1000, usual[1] - 1), usual[1]))
    try:
        before, during = settings_of_the_process(), []
        train(
            orl.BC(batch_size=4),
            orl.read(frame_files),
            tmp_path / "run",
            memory_budget="500kB",
            callback=lambda record: during.append(heap.keeping_freed_memory.is_active),
        )
        assert during == [True] and settings_of_the_process() == before
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


@pytest.mark.parametrize("model", ["auto", Dropping()], ids=["ours", "with dropout"])
def test_runs_on_threads_give_what_their_seeds_give_alone(tmp_path, model):
    def run(seed, name):
        out = tmp_path / f"{name}{seed}"
        train(orl.IQL(batch_size=32), dataset(EPISODES), out, seed=seed, model=model, steps=20)

    state = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, (0, 1), ["together"] * 2))
    for seed in (0, 1):
        run(seed, "alone")
        assert_same_weights(tmp_path / f"together{seed}", tmp_path / f"alone{seed}")
    assert torch.equal(state, torch.get_rng_state())
