"""The lower bounds in `pyproject.toml` are true, and Ray is needed only where it is used."""

import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT, python

TEST_TOOLS = ["pytest-xdist", "moto[server]>=5", "zarr<3", "numcodecs<0.16"]


def lowest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {
        name: each for name, each in project["optional-dependencies"].items() if name != "dev"
    }
    requirements = [*project["dependencies"], *(line for each in extras.values() for line in each)]
    bounds = [re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", line) for line in requirements]
    assert all(bounds), "every requirement needs a lower bound"
    return [f"{bound[1]}=={bound[2]}" for bound in bounds], list(extras)


@pytest.mark.slow
def test_the_tests_pass_on_the_lowest_versions_that_are_allowed(tmp_path):
    """torch comes with CUDA's libraries, so this takes about 7 GB of disk."""
    pins, extras = lowest_versions()
    (tmp_path / "lowest.txt").write_text("\n".join(pins))
    venv = tmp_path / "venv"
    try:
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        install = ["install", "--quiet", "--constraint", tmp_path / "lowest.txt"]
        install += ["--editable", f"{ROOT}[{','.join(extras)}]", *TEST_TOOLS]
        # With bounds that conflict, pip tries old versions for hours. `uv pip compile` names them.
        subprocess.run([venv / "bin" / "pip", *install], check=True, timeout=1200)
        tests = ["-m", "pytest", "-q", "--numprocesses=2", "--dist=loadgroup"]
        assert subprocess.run([venv / "bin" / "python", *tests], cwd=ROOT).returncode == 0
    finally:
        shutil.rmtree(venv, ignore_errors=True)


def test_without_ray_only_what_needs_it_is_refused(log, tmp_path):
    code = """
        import sys, pytest
        sys.modules["ray"] = None
        from offline_rl import *

        data = read(sys.argv[1])
        assert train(BC(), data, out=sys.argv[2], steps=1).steps == 1
        for needs_ray in (init_ray, data.to_ray, lambda: from_ray(None)):
            pytest.raises(UserError, needs_ray).match("This needs Ray")
    """
    result = python(code, log, tmp_path / "run")
    assert result.returncode == 0, result.stderr
