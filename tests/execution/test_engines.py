import functools
import logging
import multiprocessing
import os
import socket
import threading
import time

import numpy as np
import psutil
import pyarrow as pa
import pytest
from helpers import python

import offline_rl as orl
from offline_rl.execution import choice, engines
from offline_rl.execution.ray_transport import pack_item, unpack_items


def test_a_boxed_item_comes_back_whole_and_a_slice_leaves_its_array_behind():
    frames = np.random.default_rng(0).integers(256, size=(40, 84, 84), dtype=np.uint8)
    texts = pa.array([b"x" * 1000] * 1000, pa.large_binary())
    items = [{"texts": texts[3:5]}, {"frames": frames, "more": frames[::-1].copy()}]
    tables = [pack_item(item) for item in items]
    assert tables[0].nbytes < 5000
    first, second = unpack_items(pa.concat_tables(tables).combine_chunks())
    assert first["texts"].equals(texts[3:5])
    np.testing.assert_array_equal([second["frames"], second["more"][::-1]], [frames, frames])


@pytest.mark.ray
@pytest.mark.parametrize("task_count", [1, 20])
def test_ray_works_only_a_bounded_way_ahead_of_the_consumer(tmp_path, task_count):
    def mark(item):
        (tmp_path / str(item[0])).touch()
        return item

    def items(numbers):
        return (np.full(20_000, number) for number in numbers)

    engine = choice.choose_engine("ray", 0, {}).replace(queue_bytes=2**21)
    tasks = [functools.partial(items, part) for part in np.split(np.arange(200), task_count)]
    for number, item in enumerate(engine.run(tasks, mark)):
        assert item[0] == number
        if number == 8:
            time.sleep(1.5)
            assert len(list(tmp_path.iterdir())) < 50 + 10 * engine.workers
    assert number == 199


@pytest.mark.ray
def test_the_user_s_data_context_and_loggers_are_neither_changed_nor_obeyed(log, monkeypatch):
    import ray.data

    orl.init_ray()
    context = ray.data.DataContext.get_current()
    monkeypatch.setattr(context, "max_errored_blocks", -1)
    before = repr(context), logging.getLogger("ray.data").level

    def fail():
        raise ZeroDivisionError
        yield

    with pytest.raises(ZeroDivisionError):
        list(choice.choose_engine("ray", 0, {}).run([fail, lambda: iter([1])]))
    rows = orl.read(log, engine="ray").to_ray()
    assert rows.context.shuffle_strategy == context.shuffle_strategy
    assert not rows.context.execution_options.preserve_order
    assert (repr(context), logging.getLogger("ray.data").level) == before


@pytest.mark.parametrize("address", ["ray://127.0.0.1:10001", "http://127.0.0.1:8265"])
def test_an_address_from_outside_the_cluster_is_refused(address, monkeypatch):
    from offline_rl.execution import ray_runtime

    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(orl.UserError, match="ray job submit"):
        ray_runtime._cluster_address()


def test_a_cluster_from_ray_start_is_found_while_it_lives(tmp_path, monkeypatch):
    from offline_rl.execution import ray_runtime

    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", "")
    (tmp_path / "ray").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        (tmp_path / "ray" / "ray_current_cluster").write_text(address)
        assert ray_runtime._cluster_address() == address
    assert ray_runtime._cluster_address() is None


def test_decoding_threads_last_from_pass_to_pass_and_a_fork_gets_its_own():
    def threads_of_a_pass():
        engine = engines.Engine(most_threads=1)
        return set(engine.run([lambda: iter(range(9))], lambda _: threading.current_thread()))

    assert threads_of_a_pass() == threads_of_a_pass()
    child = multiprocessing.get_context("fork").Process(target=threads_of_a_pass, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.ray
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_no_process_or_folder_of_our_ray_outlives_the_program(ending):
    """A stopped actor stands for one that a busy machine gives no time to exit."""
    code = f"""
        import os, signal, psutil, ray
        from offline_rl.execution import ray_runtime
        ray_runtime.init_ray()

        @ray.remote
        class Slow:
            def pid(self):
                return os.getpid()

        actor = Slow.remote()
        os.kill(ray.get(actor.pid.remote()), signal.SIGSTOP)
        print(ray._private.worker._global_node.get_temp_dir_path())
        print(*(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
        {ending}
    """
    folder, pids = python(code).stdout.splitlines()[:2]

    def alive():
        found = psutil.process_iter(["status"])
        return [p for p in found if str(p.pid) in pids.split() and p.info["status"] != "zombie"]

    if ending != "pass":
        psutil.wait_procs(alive(), timeout=30)
    assert len(pids.split()) > 3 and alive() == [] and not os.path.exists(folder)
