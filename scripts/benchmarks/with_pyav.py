"""PyAV's bare decoding and scaling, with a share of each video on each of the machine's threads."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import timing
from av.video.reformatter import VideoReformatter
from timing import Result


def camera_prepare(folder: Path) -> Result:
    threads = len(os.sched_getaffinity(0))
    videos = sorted(folder.glob("videos/*/*/*.mp4"))

    def decode(job: tuple[Path, int]) -> int:
        path, share = job
        scaler = VideoReformatter()
        with av.open(str(path)) as video:
            stream = video.streams.video[0]
            stream.thread_count = 1
            video.seek(stream.duration * share // threads, stream=stream)
            count = stream.frames // threads
            for frame in itertools.islice(video.decode(stream), count):
                scaler.reformat(frame, 224, 224, "rgb24", threads=1).to_ndarray()
        return count

    start = timing.now()
    with ThreadPoolExecutor(threads) as pool:
        frames = sum(pool.map(decode, itertools.product(videos, range(threads))))
    return timing.result(frames // len(videos), start)


if __name__ == "__main__":
    timing.main(globals())
