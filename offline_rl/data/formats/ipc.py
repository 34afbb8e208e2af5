"""Arrow's own files and streams, as Feather and Hugging Face's `save_to_disk` write them."""

import sys
from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from offline_rl.data.blocks import Block
from offline_rl.data.formats.arrow import arrow_tables
from offline_rl.data.formats.base import Format
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import File

_FILE_MAGIC, _STREAM_MAGIC = b"ARROW1", b"\xff\xff\xff\xff"


class ArrowIPC(Format):
    name = "arrow"
    yields_steps = True

    def detect(self, file: File, head: bytes) -> bool:
        return head.startswith((_FILE_MAGIC, _STREAM_MAGIC))

    def read(self, file: File, options: ReadOptions) -> Iterator[Block]:
        row = 1
        with file.open() as stream:
            for joined in arrow_tables.joined(_batches(stream), sys.maxsize, options.block_bytes):
                table = arrow_tables.as_table(joined)
                yield from arrow_tables.read_in_blocks(table, f"{file.name}, row", row, options)
                row += table.num_rows


def _batches(stream: IO[bytes]) -> Iterator[pa.RecordBatch]:
    is_file = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    stream.seek(0)
    if not is_file:
        return iter(pa.ipc.open_stream(stream))
    reader = pa.ipc.open_file(stream)
    return map(reader.get_batch, range(reader.num_record_batches))
