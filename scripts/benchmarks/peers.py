"""Runs one contestant in a process of its own. Each peer is installed in its own environment."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from filelock import FileLock

from offline_rl.data.storage.files import cache_folder

TORCH = "torch==2.13.0"
PEERS = {
    "tensorflow": ["tensorflow==2.22.*"],
    "d3rlpy": [TORCH, "d3rlpy==2.8.1"],
    "jax": ["jax==0.10.*", "optax"],
    # Its video decoder needs FFmpeg's shared libraries on the system.
    "lerobot": ["lerobot==0.4.4"],
    "torchrl": [TORCH, "torchrl==0.15.*"],
    "rllib": [
        TORCH,
        "ray[rllib]==2.61.0",
        "pillow",
        "opencv-python-headless",
        "imagecodecs",
        "aiohttp",
    ],
}
# These keep Ray on loopback, and Ray and TensorFlow away from cloud metadata addresses.
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def python_of(library: str) -> str:
    if library not in PEERS:
        return sys.executable
    home = cache_folder() / "peers" / library
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{home}.lock"):
        if not (home / "installed").exists():
            print(f"Installing {library} into {home}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
            install = [home / "bin" / "pip", "install", "--quiet", *PEERS[library]]
            subprocess.run(install, check=True, stdout=sys.stderr)
            (home / "installed").touch()
    return str(home / "bin" / "python")


def run(library: str, *arguments: Any, script: Path | None = None) -> Any:
    command = [
        python_of(library),
        script or Path(__file__).with_name(f"with_{library}.py"),
        *arguments,
    ]
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = os.environ | PRIVATE | {"HOME": home, "LAUNCHED": str(time.time())}
        done = subprocess.run(
            list(map(str, command)), env=variables, cwd=home, capture_output=True, text=True
        )
    for line in done.stdout.splitlines():
        if line.startswith("RESULT "):
            return json.loads(line.removeprefix("RESULT "))
    sys.exit(f"{library} failed on {arguments}:\n{done.stderr[-3000:]}")
