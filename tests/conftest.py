import os
import sys

# Before anything imports Ray or a cloud client: no test talks to an outside address.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    NO_GCE_CHECK="true",
    GCE_METADATA_ROOT="127.0.0.1:9",
    GOOGLE_GCLOUD_ADC_PATH_OVERRIDE="/nonexistent",
    AWS_EC2_METADATA_DISABLED="true",
    OFFLINE_RL_RLU_URL="http://127.0.0.1:9",
    HF_ENDPOINT="http://127.0.0.1:9",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
)
os.environ.pop("RAY_ADDRESS", None)
os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)

import pytest
from helpers import SHARED, TINY

import offline_rl as orl
from offline_rl.cli.main import main


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Ray is slow to start, so its tests share one. The others are handed out a file at a time."""
    import torch

    items.sort(key=lambda item: not item.get_closest_marker("ray"))
    for item in items:
        group = "ray" if item.get_closest_marker("ray") else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
        has_gpu = torch.cuda.is_available() or "pretend_gpu" in sys.modules
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["OFFLINE_RL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _ray_only_where_it_is_needed(request):
    """A test that forks would be slowed by it, and one with a cluster of its own misled."""
    shares_ray = request.node.get_closest_marker("ray") and not request.node.get_closest_marker(
        "slow"
    )
    if not shares_ray and "ray" in sys.modules and sys.modules["ray"].is_initialized():
        sys.modules["ray"].shutdown()


@pytest.fixture(autouse=True)
def _no_plots(request, monkeypatch):
    """Drawing takes longer than most of these runs do."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("offline_rl.evaluation.curves.save", lambda records, file: None)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("../shared/data is absent")
    return SHARED


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and gives its exit code, output and error output."""

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as exit_:
            return exit_.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def cartpole(tmp_path_factory):
    from helpers import cartpole_expert

    folder = tmp_path_factory.mktemp("cartpole") / "data"
    orl.record("CartPole-v1", folder, policy=cartpole_expert, steps=3000, epsilon=0.3)
    return folder


@pytest.fixture(scope="session")
def pong(tmp_path_factory):
    """The same play in both layouts."""
    folder = tmp_path_factory.mktemp("pong")
    for layout in ("episodes", "transitions"):
        orl.record(
            "ALE/Pong-v5",
            folder / layout,
            policy="pong-expert",
            steps=150,
            epsilon=0.1,
            layout=layout,
        )
    return folder


@pytest.fixture
def log(tmp_path):
    rows = (f"{n // 5},{n % 7},{n % 3},{n % 2},1,{n % 5 == 4}" for n in range(60))
    (tmp_path / "log.csv").write_text("\n".join(["episode,obs_0,obs_1,action,reward,done", *rows]))
    return tmp_path / "log.csv"


@pytest.fixture
def policy(log, tmp_path):
    return orl.train(orl.BC(), orl.read(log), model=TINY, steps=1, out=tmp_path / "made").policy


@pytest.fixture(autouse=True)
def _no_formats_left_registered(monkeypatch):
    monkeypatch.setattr("offline_rl.data.formats.registry._registered", {})


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache of this test's own. Gives the folder of its prepared data."""
    monkeypatch.setenv("OFFLINE_RL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "prepared"


@pytest.fixture
def frame_files(tmp_path):
    """Four files of episodes with PNG frames, which take 1 MB once they are decoded."""
    from helpers import write_frames

    return write_frames(tmp_path / "frames")
