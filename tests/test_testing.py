import runpy

import numpy as np
import pytest
import torch
from helpers import ROOT

import offline_rl as orl
from offline_rl import connectors as c
from offline_rl.connectors import ClipReward
from offline_rl.testing import check_connector


def halve(obs):
    return obs / 2


def in_numpy(obs):
    return np.tanh(np.asarray(obs))


def custom(offsets=0, reads=None, base=c.Connector, call=lambda self, x, *rest: x.flatten(1)):
    members = {"offsets": offsets, "__call__": call, **({"reads": reads} if reads else {})}
    return type("Mine", (base,), members)()


@pytest.mark.parametrize(
    "connector",
    [
        c.FrameStack(3),
        c.NormalizeObs(),
        c.ClipReward(),
        c.ScaleActions(),
        c.PrevActionReward(),
        c.ReturnsToGo(),
        c.StateColumns(4),
        halve,
        in_numpy,
    ],
)
def test_built_ins_and_functions_keep_the_contract(connector):
    check_connector(connector)


@pytest.mark.parametrize("connector", [c.Resize(64), c.FrameStack(4), c.NormalizeObs()])
def test_picture_stages_keep_the_contract(pong, connector):
    check_connector(connector, orl.read(pong / "episodes"), before=[c.DecodePNG()])


@pytest.mark.parametrize(
    "path", sorted((ROOT / "connectors").glob("*.py")), ids=lambda path: path.stem
)
def test_the_examples_run_keep_the_contract_and_train_from_the_command_line(
    path, tmp_path, cli, capsys
):
    example = runpy.run_path(str(path), run_name="__main__")
    assert "obs" in capsys.readouterr().out
    for index, connector in enumerate(example["CONNECTORS"]):
        if not isinstance(connector, c.DecodePNG):
            check_connector(
                connector, example["sample_data"](), before=example["CONNECTORS"][:index]
            )
    example["sample_data"]().write(tmp_path / "data")
    code, out, _ = cli(
        "train",
        "bc",
        "--data",
        tmp_path / "data",
        "--out",
        tmp_path / "run",
        "--steps",
        1,
        "--batch-size",
        4,
        "--code",
        path,
    )
    assert code == 0 and type(example["CONNECTORS"][-1]).__name__ in out


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda self, x: x - x.mean(0), "one at a time"),
        (lambda self, x: x + torch.rand_like(x), "is different"),
        (lambda self, x: x if x.abs().sum() < 1e9 else -x, "torch.export"),
    ],
)
def test_the_contract_catches(call, reason):
    with pytest.raises(AssertionError, match=reason):
        check_connector(custom(call=call))


def test_a_gap_in_another_column_is_no_difference():
    steps = np.arange(6.0)
    extras = {"note": np.where(steps == 2, np.nan, steps)}
    data = orl.from_arrays(steps[:, None], np.arange(6) % 2, steps, extras=extras)
    assert check_connector(ClipReward(), data) is None
