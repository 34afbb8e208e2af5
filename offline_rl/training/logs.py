"""A run's metrics: `metrics.jsonl`, TensorBoard events, and a plot."""

import contextlib
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from offline_rl.checkpoints import checkpoint_files
from offline_rl.checkpoints.folder import RunFolder
from offline_rl.data.containers import tfrecord

METRICS, PLOT = "metrics.jsonl", "curves.png"
Record = dict[str, float]


class Logs:
    """For a folder at a URI, the files grow on the local disk and are copied at each checkpoint."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._staging = None if folder.is_local else tempfile.TemporaryDirectory()
        self._local = Path(self._staging.name if self._staging else folder.path)
        self._events = self._local / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"
        self._rewound_to: int | None = None
        self.records: list[Record] = []
        if folder.filesystem.exists(f"{folder.path}/{METRICS}"):
            for line in folder.filesystem.cat_file(f"{folder.path}/{METRICS}").splitlines():
                # A kill may have cut the last line short.
                with contextlib.suppress(ValueError):
                    self.records.append(json.loads(line))

    def rewind(self, step: int) -> None:
        """Forgets what came after this step, since it is about to be done again."""
        self.records = [record for record in self.records if record["step"] <= step]
        content = "".join(json.dumps(record) + "\n" for record in self.records).encode()
        with self._folder.writing():
            checkpoint_files.put(
                RunFolder(self._local).filesystem, str(self._local / METRICS), content
            )
        self._rewound_to = step

    def add(self, record: Record) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self.records.append(record)
        events: list[Any] = []
        if self._rewound_to is not None:
            # A start mark makes TensorBoard drop the later steps of an earlier attempt.
            start = SessionLog(status=SessionLog.START)
            events = [
                Event(file_version="brain.Event:2"),
                Event(step=self._rewound_to + 1, session_log=start),
            ]
            self._rewound_to = None
        values = [
            {"tag": name, "simple_value": value} for name, value in record.items() if name != "step"
        ]
        events.append(
            Event(wall_time=time.time(), step=int(record["step"]), summary={"value": values})
        )
        with self._folder.writing():
            self._events.parent.mkdir(exist_ok=True)
            with (self._local / METRICS).open("a") as lines, self._events.open("ab") as stream:
                lines.write(json.dumps(record) + "\n")
                for event in events:
                    tfrecord.write(stream, event.SerializeToString())

    def publish(self, plot: bool) -> None:
        with self._folder.writing():
            if plot and self.records:
                from offline_rl.training.curves import draw

                draw(self.records, self._local / PLOT)
            for file in self._local.rglob("*") if self._staging else ():
                if file.is_file():
                    target = f"{self._folder.path}/{file.relative_to(self._local).as_posix()}"
                    self._folder.filesystem.makedirs(target.rpartition("/")[0], exist_ok=True)
                    self._folder.filesystem.pipe_file(target, file.read_bytes())
