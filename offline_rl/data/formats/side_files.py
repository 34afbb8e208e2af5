"""Files that lie beside the data, such as `config.json`. They are left out, with a warning."""

import collections
import posixpath
import re
from collections.abc import Sequence

from offline_rl.core.errors import DataError
from offline_rl.data.storage.files import File
from offline_rl.data.tables.roles import MissingColumnError

_USUAL_NAMES = re.compile(
    r"(.*[_.-])?(config|cfg|params|hparams|args|settings|meta|metadata|info|stats|statistics"
    r"|summary|manifest|schema|progress|result|results|metrics|monitor)",
    re.IGNORECASE,
)
# Files with these endings are seldom logs of steps.
_OTHER_ENDINGS = frozenset({
    ".yaml", ".yml", ".toml", ".ini", ".cfg", ".log", ".txt", ".py", ".ipynb", ".sh", ".html",
    ".pdf", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".mp4", ".pt", ".pth", ".ckpt", ".onnx",
    ".safetensors",
})  # fmt: skip


def suspects(files: Sequence[File]) -> set[File]:
    """The files that may be side files: found in a folder, and named unlike most of the data."""
    sizes: collections.Counter[str] = collections.Counter()
    for file in files:
        if not _is_named_as_side_file(file):
            sizes[_ending(file)] += file.size
    if not sizes:
        return set()
    usual_ending, _ = sizes.most_common(1)[0]
    return {
        file
        for file in files
        if file.is_in_folder and (_is_named_as_side_file(file) or _ending(file) != usual_ending)
    }


def is_side_file(file: File, error: DataError) -> bool:
    """Whether a suspect that raised this error is a side file, rather than damaged data."""
    has_no_steps = isinstance(error, MissingColumnError) and error.lacks_both
    return has_no_steps or _ending(file) in _OTHER_ENDINGS


def _is_named_as_side_file(file: File) -> bool:
    stem, _ = posixpath.splitext(posixpath.basename(file.path))
    return _ending(file) in _OTHER_ENDINGS or bool(_USUAL_NAMES.fullmatch(stem))


def _ending(file: File) -> str:
    return posixpath.splitext(file.path.removesuffix(".gz"))[1].lower()
