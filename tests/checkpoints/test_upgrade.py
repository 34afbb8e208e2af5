"""Runs of format version 1, as both releases stored them."""

import json
import shutil

import pytest
from helpers import ROOT

import offline_rl as orl
from offline_rl.checkpoints.folder import RunFolder, checked_config
from offline_rl.inference.loading import open_checkpoint


@pytest.mark.parametrize("release", ["f066837", "d4be9f3"])
def test_every_stored_run_gets_the_keys_that_a_new_one_has(shared, policy, tmp_path, release):
    new = open_checkpoint(tmp_path / "made", ()).manifest
    runs = list((shared.parent / "released" / release / "runs").iterdir())
    assert len(runs) > 8
    for run in runs:
        for old in (open_checkpoint(run, ()).manifest, RunFolder(run).read_config()):
            assert old["version"] == 2 and old.keys() <= new.keys()
            assert old["policy"].keys() == new["policy"].keys()
            assert old["data"].keys() == new["data"].keys()


def test_marwil_of_the_first_release_goes_on_with_the_paper_s_method(shared):
    runs = {
        release: shared.parent / "released" / release / "runs" for release in ("f066837", "d4be9f3")
    }
    weights = [
        RunFolder(folder / "marwil-lstm").read_config()["algorithm"]["fields"]["episode_weight"]
        for folder in runs.values()
    ]
    assert weights == [0.0, 1.0]


def test_a_user_s_subclass_gains_the_fields_that_ours_did():
    class Mine(orl.MARWIL):
        pass

    saved = json.loads((ROOT / "tests/fixtures/run-v1/config.json").read_text())
    saved["algorithm"] = {"name": "Mine", "fields": {"beta": 1.0}}
    fields = checked_config(saved)["algorithm"]["fields"]
    assert Mine(**fields) == Mine(beta=1.0, episode_weight=0.0)


def test_an_old_run_is_left_as_it_is_and_goes_on_in_the_new_version(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/streamed-run-v1", tmp_path / "run")
    old = max(run.glob("checkpoints/*/checkpoint.json"))
    before = old.read_bytes()
    data = orl.read(ROOT / "tests/fixtures/dataset-v1")
    step = json.loads(before)["step"]
    assert orl.train(data=data, out=run, resume=True, steps=step + 1).steps == step + 1
    newest = json.loads(max(run.glob("checkpoints/*/checkpoint.json")).read_text())
    assert (json.loads(before)["version"], newest["version"]) == (1, 2)
    assert old.read_bytes() == before
