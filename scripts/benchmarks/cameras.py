"""A LeRobot dataset of two cameras, whose pictures are about as hard to compress as real ones."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import av
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import offline_rl as orl

HEIGHT, WIDTH, FPS, EPISODE_STEPS = 480, 640, 30, 450
NAMES = ("observation.images.front", "observation.images.wrist")
PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"


def write(folder: Path, steps: int, episode_steps: int = EPISODE_STEPS) -> None:
    rng = np.random.default_rng(0)
    state, action = rng.normal(size=(2, steps, 6)).astype(np.float32)
    episode = np.arange(steps) // episode_steps
    orl.from_arrays(state, action, episode_id=episode).write(folder, format="lerobot")

    info = json.loads((folder / "meta/info.json").read_text()) | {"video_path": PATH}
    listing = folder / "meta/episodes/chunk-000/file-000.parquet"
    episodes = pq.read_table(listing).to_pylist()
    for name in NAMES:
        _encode(folder / PATH.format(video_key=name, chunk_index=0, file_index=0), steps, rng)
        axes = ["height", "width", "channel"]
        info["features"][name] = {"dtype": "video", "shape": [HEIGHT, WIDTH, 3], "names": axes}
        for row in episodes:
            row[f"videos/{name}/chunk_index"] = row[f"videos/{name}/file_index"] = 0
            row[f"videos/{name}/from_timestamp"] = row["dataset_from_index"] / FPS
            row[f"videos/{name}/to_timestamp"] = row["dataset_to_index"] / FPS
    pq.write_table(pa.Table.from_pylist(episodes), listing)
    (folder / "meta/info.json").write_text(json.dumps(info))


def _encode(path: Path, steps: int, rng: np.random.Generator) -> None:
    """With LeRobot's own settings."""
    path.parent.mkdir(parents=True)
    with av.open(str(path), "w") as output:
        stream = output.add_stream("libsvtav1", FPS, {"g": "2", "crf": "30", "preset": "12"})
        stream.height, stream.width, stream.pix_fmt = HEIGHT, WIDTH, "yuv420p"
        for picture in _pictures(steps, rng):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        output.mux(stream.encode())
    # As root, SVT-AV1 gives its caller real-time priority, which starves other processes.
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _pictures(steps: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """A camera that sways over a scene with detail at every scale, and has sensor noise."""
    size = (2 * WIDTH, 2 * HEIGHT)
    layers = [
        cv2.resize(rng.normal(size=(size[1] // grain, size[0] // grain, 3)), size) * grain**0.6
        for grain in (2, 4, 8, 16, 32, 64, 128)
    ]
    scene = (128 + 45 * sum(layers) / sum(layers).std()).clip(8, 247).astype(np.uint8)
    noise = rng.integers(0, 5, (2 * HEIGHT, WIDTH, 3), np.uint8)
    for step in range(steps):
        top = int(HEIGHT / 2 * (1 + 0.9 * np.sin(step / 97)))
        left = int(WIDTH / 2 * (1 + 0.9 * np.sin(step / 61)))
        start = rng.integers(HEIGHT)
        yield scene[top : top + HEIGHT, left : left + WIDTH] + noise[start : start + HEIGHT]
