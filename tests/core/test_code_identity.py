"""An edit of the user's code never changes a saved policy, or prepared data, in silence."""

import sys
import uuid

import numpy as np
import pytest
import torch
from helpers import python, resume, train

import offline_rl as orl
from offline_rl.core import user_code

CODE = """
import dataclasses, torch
from offline_rl.connectors import Connector
LIMIT = 7.25
SETTINGS = {"gain": 2.0}

def helper(values):
    return torch.where(values == -12345.5, 0, values)

def clip(obs):
    return helper(obs).clamp(-LIMIT, LIMIT) * SETTINGS["gain"] - obs.sin()

@dataclasses.dataclass(frozen=True)
class Shift(Connector):
    column: str = "action"

    def __call__(self, action):
        return action + 1

    def inverse(self, action):
        return action - 1

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)
        self.bend = torch.nn.ReLU()

    def forward(self, obs):
        return self.bend(self.layer(obs))
"""
EDITS_OF_CLIP = {
    "a global": ("7.25", "7.26"),
    "a dict's value": ("2.0}", "3.0}"),
    "a helper's rare case": ("-12345.5", "-999.5"),
    "an operator": ("- obs.sin", "+ obs.sin"),
}
OTHER_EDITS = {
    "an inverse": ("action - 1", "action * 1"),
    "a model's layer": ("ReLU", "Tanh"),
    "a model's order": ("self.bend(self.layer(obs))", "self.layer(self.bend(obs))"),
}
HARMLESS = {
    "comments": ("return self.bend", '"""Bent."""\n\n        # So.\n        return self.bend'),
    "a name": ("values", "numbers"),
    "a rewrite": ("helper(obs).clamp(", "torch.clamp(helper(obs), "),
}
OBS = np.array([0.3, -0.4])


@pytest.fixture
def code(tmp_path):
    """Gives the module after an edit, as a new process would import it."""
    file = tmp_path / f"mine_{uuid.uuid4().hex}.py"

    def load(old="", new=""):
        assert old in CODE
        file.write_text(CODE.replace(old, new) if old else CODE)
        sys.modules.pop(file.stem, None)
        user_code._used.clear()
        return user_code.load(file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)
        yield load
    del sys.modules[file.stem]


@pytest.fixture
def files(tmp_path):
    rng = np.random.default_rng(0)
    orl.from_arrays(rng.normal(size=(60, 2)), rng.normal(size=(60, 2))).write(tmp_path / "data")
    return orl.read(tmp_path / "data")


def trained(mine, files, out):
    return train(orl.BC(), files, out, connectors=[mine.clip, mine.Shift()], model=mine.Net())


@pytest.mark.parametrize("edit", [*EDITS_OF_CLIP, *OTHER_EDITS])
def test_an_edit_stops_loading_and_resuming(code, files, tmp_path, edit):
    trained(code(), files, tmp_path / "run")
    mine = code(*(EDITS_OF_CLIP | OTHER_EDITS)[edit])
    # The old class is still among `Connector`'s subclasses, and would rightly be found.
    given = [mine.clip, mine.Shift()]
    with pytest.raises(orl.UserError, match="has changed since the run was trained"):
        resume(tmp_path / "run", steps=6, connectors=given)
    if edit != "an inverse":
        with pytest.raises(orl.UserError, match="has changed since the run was trained"):
            orl.load_policy(tmp_path / "run")


@pytest.mark.parametrize("edit", HARMLESS)
def test_an_edit_that_changes_nothing_does_not(code, files, tmp_path, edit):
    expected = trained(code(), files, tmp_path / "run").policy.act(OBS)
    code(*HARMLESS[edit])
    np.testing.assert_array_equal(orl.load_policy(tmp_path / "run").act(OBS), expected)
    assert resume(tmp_path / "run", steps=6, progress=False).steps == 6


@pytest.mark.parametrize("edit", EDITS_OF_CLIP)
def test_an_edit_stops_every_use_of_data_that_has_it_baked_in(code, files, tmp_path, edit):
    prepared = orl.prepare(files, tmp_path / "out", connectors=[code().clip])
    mine = code(*EDITS_OF_CLIP[edit])
    for use in (
        lambda: train(orl.BC(), prepared, tmp_path / "run"),
        lambda: orl.batches(prepared, connectors=[mine.clip]),
        lambda: orl.prepare(prepared, tmp_path / "again"),
    ):
        with pytest.raises(orl.UserError, match=r"'clip' has changed since .* was prepared"):
            use()
    with pytest.raises(orl.UserError, match="other files, options or code"):
        orl.prepare(files, tmp_path / "out", connectors=[mine.clip])
    again = orl.prepare(files, tmp_path / "out", connectors=[mine.clip], overwrite=True)
    expected = mine.clip(torch.tensor(next(files.episodes()).obs).float())
    np.testing.assert_allclose(next(again.episodes()).obs, expected, atol=1e-6)


def test_another_process_finds_the_code_unchanged_and_another_python_goes_by_results(
    code, files, tmp_path
):
    mine = code()
    trained(mine, files, tmp_path / "run")
    script = """
        import sys, offline_rl as orl
        sys.implementation.cache_tag = sys.argv[2] or sys.implementation.cache_tag
        orl.load_policy("run", code=sys.argv[1])
    """
    assert python(script, mine.__file__, "", cwd=tmp_path).stderr == ""
    code(*EDITS_OF_CLIP["an operator"])
    assert "has changed" in python(script, mine.__file__, "another", cwd=tmp_path).stderr


def noisy(obs):
    return obs + torch.randn_like(obs)


def test_a_stage_that_draws_random_numbers_is_no_edit(files, tmp_path):
    train(orl.BC(), files, tmp_path / "run", connectors=[noisy])
    assert orl.load_policy(tmp_path / "run").act(OBS).shape == (2,)
