"""Hive partitions: a folder named `key=value` is a column of every table in it."""

import re
import urllib.parse
from collections.abc import Sequence
from typing import Any

from offline_rl.core import addresses
from offline_rl.data.storage.files import File

_FOLDER = re.compile(r"(?:^|/)([^/=]+)=([^/=]*)(?=/)")
_NULL = "__HIVE_DEFAULT_PARTITION__"
# With no leading zero, which would make `07` and `7` one.
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")


def folder_keys(files: Sequence[File]) -> dict[str, dict[str, Any]]:
    """Each file's partition keys, by its path. A key's values are integers if they all can be."""
    written = {file.path: dict(_FOLDER.findall(addresses.bare(file.path))) for file in files}
    text_keys = {
        key
        for keys in written.values()
        for key, value in keys.items()
        if value != _NULL and not _INTEGER.fullmatch(value)
    }
    return {
        path: {key: _parsed(value, is_text=key in text_keys) for key, value in keys.items()}
        for path, keys in written.items()
    }


def _parsed(value: str, is_text: bool) -> str | int | None:
    if value == _NULL:
        return None
    return urllib.parse.unquote(value) if is_text else int(value)
