import functools
import multiprocessing
import threading
import time

import numpy as np
import pyarrow as pa
import pytest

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
def test_ray_decodes_only_a_few_items_ahead_of_the_consumer(tmp_path):
    def mark(item):
        (tmp_path / str(item[0])).touch()
        return item

    def items(start):
        return (np.full(20_000, number) for number in range(start, start + 20))

    engine = choice.choose_engine("ray", 0, {})
    tasks = [functools.partial(items, start) for start in (0, 20)]
    ahead = []
    for number, item in enumerate(engine.run(tasks, mark, readers=1)):
        assert item[0] == number
        time.sleep(1.5 if number == 8 else 0)
        ahead.append(len(list(tmp_path.iterdir())) - number - 1)
    assert len(ahead) == 40 and max(ahead) <= 2 * engine.workers + 4


def test_decoding_threads_last_from_pass_to_pass_and_a_fork_gets_its_own():
    def threads_of_a_pass():
        engine = engines.Engine(cpus=1)
        return set(engine.run([lambda: iter(range(9))], lambda _: threading.current_thread()))

    assert threads_of_a_pass() == threads_of_a_pass()
    child = multiprocessing.get_context("fork").Process(target=threads_of_a_pass, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
