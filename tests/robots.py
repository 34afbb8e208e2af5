"""LeRobot datasets whose every frame shows its own number."""

import fractions
import json
import os

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

LENGTHS = (9, 1, 14, 7, 12, 5)
FPS = 10
B_FRAMES = "libx264", {"bf": "3", "g": "250", "x264-params": "b-adapt=0:scenecut=0"}
OPEN_GOP = "libx264", {"bf": "3", "g": "8", "x264-params": "b-adapt=0:scenecut=0:open-gop=1"}
AV1 = "libsvtav1", {"g": "2", "crf": "30"}
MPEG4 = "mpeg4", {"g": "12", "bf": "2"}
# What each camera adds to the step's number.
CAMERAS = {"observation.images.top": 0, "observation.images.wrist": 100}


def picture(number):
    """Eight stripes, which are its bits."""
    bits = np.unpackbits(np.uint8(number)) * 255
    return np.ascontiguousarray(np.broadcast_to(np.repeat(bits, 8)[None, :, None], (64, 64, 3)))


def numbers_in(pictures):
    return np.packbits(pictures[:, 32, 4::8, 0] > 127, axis=1)[:, 0].tolist()


def write_video(path, numbers, codec, times=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec[0], FPS, codec[1])
        stream.width = stream.height = 64
        stream.pix_fmt = "yuv420p"
        for time, number in zip(times or range(len(numbers)), numbers, strict=True):
            frame = av.VideoFrame.from_ndarray(picture(number), "rgb24")
            frame.pts, frame.time_base = time, fractions.Fraction(1, FPS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    # As root, SVT-AV1 gives its caller real-time priority, which starves other processes.
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def steps_of(episode):
    start = sum(LENGTHS[:episode])
    return list(range(start, start + LENGTHS[episode]))


def write_table(path, episodes):
    rows = [
        {
            "observation.state": [float(step), 0.5],
            "action": [float(step), -1.0],
            "next.reward": float(step),
            "next.done": frame == LENGTHS[episode] - 1,
            "next.success": frame == LENGTHS[episode] - 1 and episode == 2,
            "frame_index": frame,
            "episode_index": episode,
            "task_index": episode % 2,
        }
        for episode in episodes
        for frame, step in enumerate(steps_of(episode))
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=4)


def write_lerobot(folder, version="v3.0", codec=B_FRAMES):
    vector = {"dtype": "float32", "shape": [2]}
    features = {key: {"dtype": "video", "shape": [64, 64, 3]} for key in CAMERAS}
    features |= {"observation.state": vector, "action": vector}
    kinds = {"next.reward": "float32", "next.done": "bool", "next.success": "bool"}
    kinds |= dict.fromkeys(["frame_index", "episode_index", "task_index"], "int64")
    features |= {key: {"dtype": dtype, "shape": [1]} for key, dtype in kinds.items()}
    (folder / "meta").mkdir(parents=True)
    paths = (_write_v3 if version == "v3.0" else _write_v2)(folder, codec)
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 4, "features": features}
    info |= {"splits": {"train": "0:4", "test": "4:6"}, **paths}
    (folder / "meta" / "info.json").write_text(json.dumps(info))
    return folder


def _write_v2(folder, codec):
    paths = {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/{episode_index:06d}.mp4",
    }
    for episode in range(len(LENGTHS)):
        place = {"episode_chunk": episode // 4, "episode_index": episode}
        write_table(folder / paths["data_path"].format(**place), [episode])
        for key, added in CAMERAS.items():
            numbers = [added + step for step in steps_of(episode)]
            write_video(folder / paths["video_path"].format(video_key=key, **place), numbers, codec)
    lists = {
        "episodes": [{"episode_index": n, "length": size} for n, size in enumerate(LENGTHS)],
        "tasks": [{"task_index": 0, "task": "push"}, {"task_index": 1, "task": "pull"}],
    }
    for name, rows in lists.items():
        (folder / "meta" / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return paths


def _write_v3(folder, codec):
    """The table and the two cameras each change files at other episodes."""
    paths = {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }
    rows = [{"episode_index": n, "length": size} for n, size in enumerate(LENGTHS)]
    for file, episodes in enumerate([(0, 1, 2), (3, 4, 5)]):
        write_table(folder / paths["data_path"].format(chunk_index=0, file_index=file), episodes)
        for episode in episodes:
            rows[episode] |= {"data/chunk_index": 0, "data/file_index": file}
    groupings = [[(0, 1, 2, 3), (4, 5)], [(0,), (1, 2, 3, 4, 5)]]
    for (key, added), groups in zip(CAMERAS.items(), groupings, strict=True):
        for file, episodes in enumerate(groups):
            numbers = []
            for episode in episodes:
                start = len(numbers) / FPS
                numbers += [added + step for step in steps_of(episode)]
                place = {"chunk_index": file, "file_index": 0}
                times = {"from_timestamp": start, "to_timestamp": len(numbers) / FPS}
                rows[episode] |= {f"videos/{key}/{n}": v for n, v in (place | times).items()}
            write_video(folder / paths["video_path"].format(video_key=key, **place), numbers, codec)
    (folder / "meta/episodes/chunk-000").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / "meta/episodes/chunk-000/file-000.parquet")
    tasks = pa.table({"task_index": [0, 1], "__index_level_0__": ["push", "pull"]})
    pq.write_table(tasks, folder / "meta" / "tasks.parquet")
    return paths
