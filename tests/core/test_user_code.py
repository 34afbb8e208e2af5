"""Functions and classes that share a name."""

import numpy as np
import pytest
from helpers import python, train

import offline_rl as orl
from offline_rl.core import user_code

CODE = """
import dataclasses, torch
from offline_rl.connectors import Connector

def scale(obs):
    return {body}

@dataclasses.dataclass(frozen=True)
class Scale(Connector):
    def __call__(self, obs):
        return {body}

class Net(torch.nn.Module):
    def forward(self, obs):
        return {body}
"""
OBS = np.array([0.01, 0.02])


@pytest.fixture
def files(tmp_path):
    written = [tmp_path / f"{name}_{tmp_path.name}.py" for name in ("one", "two")]
    for file, body in zip(written, ("obs * 100", "obs + 1"), strict=True):
        file.write_text(CODE.format(body=body))
    return written


def data():
    rng = np.random.default_rng(0)
    return orl.from_arrays(rng.normal(size=(60, 2)), rng.normal(size=(60, 2)))


def test_namesakes_stay_apart_within_a_run_and_between_runs(files, tmp_path):
    one, two = user_code.load_all(files)
    runs = {
        "functions": {"connectors": [one.scale, two.scale]},
        "classes": {"connectors": [one.Scale(), two.Scale()]},
        "first model": {"connectors": [], "model": one.Net()},
        "second model": {"connectors": [], "model": two.Net()},
    }
    trained = {n: train(orl.BC(), data(), tmp_path / n, **own).policy for n, own in runs.items()}
    expected = [policy.act(OBS).tolist() for policy in trained.values()]
    assert [orl.load_policy(tmp_path / name).act(OBS).tolist() for name in runs] == expected
    code = f"""
        import offline_rl as orl
        code = {list(map(str, files))}
        print([orl.load_policy(run, code=code).act([0.01, 0.02]).tolist() for run in {list(runs)}])
    """
    assert python(code, cwd=tmp_path).stdout.strip() == str(expected)


def test_a_stranger_of_the_same_name_is_refused_but_moved_code_is_not(files, tmp_path):
    train(orl.BC(), data(), tmp_path / "run", connectors=[user_code.load(files[0]).scale])
    (tmp_path / "moved.py").write_text("# Moved.\n" + files[0].read_text())
    code = "import sys, offline_rl as orl; orl.load_policy('run', code=sys.argv[1])"
    assert "has changed since" in python(code, files[1], cwd=tmp_path).stderr
    assert python(code, "moved.py", cwd=tmp_path).stderr == ""


def test_code_that_was_rewritten_to_the_same_effect_still_resumes(files, tmp_path):
    one = user_code.load(files[0])
    train(orl.BC(), data(), tmp_path / "run", connectors=[one.scale])
    exec("def scale(obs): return 100 * obs", vars(one))
    assert (
        train(
            orl.BC(), data(), tmp_path / "run", connectors=[one.scale], resume=True, steps=7
        ).steps
        == 7
    )
