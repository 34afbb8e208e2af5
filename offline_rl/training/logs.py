"""`Logs`: a run's `metrics.jsonl`, its TensorBoard events, and its plot."""

import contextlib
import json
import math
import posixpath
import tempfile
import time
from pathlib import Path
from typing import Any

from offline_rl.checkpoints.folder import METRICS, PLOT, RunFolder
from offline_rl.data.storage.store import LOCAL

# Metrics by name, with their `step`.
Record = dict[str, float]


class Logs:
    """Writes a run's logs. For a folder at a URI, they grow locally until `publish` copies them."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._staging = None if folder.is_local else tempfile.TemporaryDirectory()
        self._local = Path(self._staging.name if self._staging else folder.path)
        # TensorBoard's writer, from the first record on.
        self._events: Any = None
        self._rewound_to: int | None = None
        self.records = folder.read_metrics()

    def rewind(self, step: int) -> None:
        """Forgets what came after this step, since it is about to be done again."""
        self.records = [record for record in self.records if record["step"] <= step]
        content = "".join(map(_json_line, self.records)).encode()
        with self._folder.writing():
            LOCAL.put(str(self._local / METRICS), content)
        self._rewound_to = step

    def add(self, record: Record) -> None:
        self.records.append(record)
        with self._folder.writing():
            with (self._local / METRICS).open("a") as lines:
                lines.write(_json_line(record))
            self._add_to_tensorboard(record)

    def close(self) -> None:
        if self._events is not None:
            # Each record is already flushed, and a failure there was reported.
            with contextlib.suppress(OSError):
                self._events.close()

    def publish(self, plot: bool) -> None:
        """Draws the curves if `plot` is set, and uploads the files if the folder is remote."""
        with self._folder.writing():
            if plot and self.records:
                from offline_rl.evaluation import curves

                curves.save(self.records, self._local / PLOT)
        if self._staging:
            self._upload()

    def _add_to_tensorboard(self, record: Record) -> None:
        # Not `SummaryWriter`, whose thread would hide a full disk and write after a checkpoint.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        if self._events is None:
            folder = self._local / "tensorboard"
            folder.mkdir(exist_ok=True)
            self._events = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        if self._rewound_to is not None:
            # A start mark makes TensorBoard drop the later steps of an earlier attempt.
            start = SessionLog(status=SessionLog.START)
            self._events.write_event(Event(step=self._rewound_to + 1, session_log=start))
            self._rewound_to = None
        scalars = [
            {"tag": name, "simple_value": value} for name, value in record.items() if name != "step"
        ]
        step = int(record["step"])
        self._events.write_event(
            Event(wall_time=time.time(), step=step, summary={"value": scalars})
        )
        self._events.flush()

    def _upload(self) -> None:
        storage = self._folder.storage
        for file in filter(Path.is_file, self._local.rglob("*")):
            target = f"{self._folder.path}/{file.relative_to(self._local).as_posix()}"
            storage.make_folder(posixpath.dirname(target))
            storage.put(target, file.read_bytes())


def _json_line(record: Record) -> str:
    """JSON has no NaN or infinity, so those are null."""
    strict = {name: value if math.isfinite(value) else None for name, value in record.items()}
    return json.dumps(strict) + "\n"
