import dataclasses

import numpy as np
import pytest
from helpers import dataset, random_episodes, train

import offline_rl as orl
from offline_rl.connectors import Connector, FrameStack


@dataclasses.dataclass(frozen=True)
class Decorated(Connector):
    factor: float = 100
    column = "reward"

    def __call__(self, values):
        return self.factor * values


class Plain(Connector):
    column = "reward"

    def __call__(self, values):
        return 100 * values


class Annotated(Connector):
    column: str = "reward"

    def __call__(self, values):
        return 100 * values


class Inherited(Plain):
    pass


@pytest.mark.parametrize("kind", [Decorated, Inherited, Plain, Annotated])
def test_a_column_named_in_the_class_body_is_the_default(kind):
    data = orl.from_arrays(np.ones((2, 1)), [0, 1], [5.0, 5.0])
    batch = next(orl.batches(data, connectors=[kind()], columns=["reward"]))
    assert (batch["reward"].tolist(), batch["obs"].tolist()) == ([500, 500], [[1], [1]])
    assert kind(column="obs").column == "obs"


def test_other_fields_keep_their_order_and_algorithms_get_the_same(tmp_path):
    class Deep(FrameStack):
        frames = 8

    class Slow(orl.BC):
        lr = 1e-5

    assert (Decorated(3).factor, Deep().frames, Deep(2).frames, FrameStack().frames) == (3, 8, 2, 4)
    assert train(Slow(), dataset(random_episodes(0)), tmp_path).metrics["lr"] == 1e-5
