"""Downloads RL Unplugged shards into the cache."""

import base64
import os
import re
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path

import google_crc32c
import urllib3
from filelock import FileLock
from tqdm import tqdm

from offline_rl.core import addresses
from offline_rl.core.errors import DataError, UserError
from offline_rl.data.storage import web
from offline_rl.data.storage.failures import StorageError, retried
from offline_rl.data.storage.files import cache_folder, make_private_folder

_BUCKET = "https://storage.googleapis.com/rl_unplugged"
_SHARD_COUNTS = {
    "atari": 100,
    "atari_episodes_ordered": 50,
    "dm_control_suite_episodes": 100,
    "dm_locomotion_episodes": 100,
}
# In `atari_episodes_ordered`, these have one shard fewer.
_SHORT_GAMES = ("Carnival", "Gravitar", "StarGunner")


def fetch_shards(uri: str, shards: int | Iterable[int] | None) -> list[Path]:
    """The cached files of an `rlu://` dataset, downloaded if need be.

    `shards` is how many to take from the start, or which ones. None takes them all.
    """
    match = re.fullmatch(r"(\w+)/(\w+)/(run_\d|train)", uri.removeprefix("rlu://"), re.ASCII)
    if not match or match[1] not in _SHARD_COUNTS:
        raise UserError(
            f"Cannot read {uri}. Write it like rlu://atari/Pong/run_1, starting with one of "
            f"{', '.join(_SHARD_COUNTS)}."
        )
    suite, task, split = match.groups()
    total = _SHARD_COUNTS[suite]
    if suite == "atari_episodes_ordered" and task in _SHORT_GAMES:
        total -= 1
    if shards is None:
        shards = total
    chosen = list(range(shards) if isinstance(shards, int) else dict.fromkeys(shards))
    if not chosen or not all(0 <= shard < total for shard in chosen):
        raise UserError(f"{uri} has shards 0 to {total - 1}. Give a count, or a list of those.")
    bucket = os.environ.get("OFFLINE_RL_RLU_URL", _BUCKET)
    folder = cache_folder() / "rl_unplugged"
    make_private_folder(folder)
    names = [f"{suite}/{task}/{split}-{shard:05d}-of-{total:05d}" for shard in chosen]
    return [fetch(addresses.joined(bucket, name), folder / name) for name in names]


def fetch(url: str, target: Path) -> Path:
    """Downloads with retries. `target` appears only once it is whole and its checksum holds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.part")
    most_bytes = 0

    def attempt() -> None:
        nonlocal most_bytes
        try:
            _resume(url, partial)
            partial.replace(target)
        except (OSError, urllib3.exceptions.HTTPError):
            nbytes = partial.stat().st_size if partial.exists() else 0
            if nbytes <= most_bytes:
                raise
            # It got further than any before it, so it does not count as a failure.
            most_bytes = nbytes

    with FileLock(target.with_name(".lock")):
        try:
            while not target.exists():
                retried(attempt, f"download {url}", warns=False)
        except FileNotFoundError as error:
            raise DataError(f"Cannot download {url}: {error}. Check the name.") from None
        except StorageError as error:
            raise DataError(f"{error} What has arrived stays in the cache.") from None
    return target


def _resume(url: str, partial: Path) -> None:
    """Downloads what `partial` still lacks. Raises `ConnectionError` unless it is then whole."""
    offset = partial.stat().st_size if partial.exists() else 0
    # Shards are gzip files. Accepting gzip keeps the bucket from unpacking them on the way.
    with web.get(url, f"{offset}-" if offset else None, encoding="gzip") as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            partial.unlink(missing_ok=True)
            raise ConnectionError("the file is shorter than what has arrived of it")
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            offset = 0
        length = response.headers.get("Content-Length")
        size = offset + int(length) if length else None
        hashes = response.headers.get("x-goog-hash", "")
        name = addresses.bare(url).rpartition("/")[2]
        with (
            partial.open("ab" if offset else "wb") as out,
            tqdm(
                desc=name, total=size, initial=offset, unit="B", unit_scale=True, disable=None
            ) as bar,
        ):
            while chunk := response.raw.read1(2**20, decode_content=False):
                out.write(chunk)
                bar.update(len(chunk))
    if size is not None and partial.stat().st_size != size:
        raise ConnectionError(
            f"the connection closed after {partial.stat().st_size} of {size} bytes"
        )
    expected = re.search(r"crc32c=([^,\s]+)", hashes)
    if expected and _crc32c(partial) != expected[1]:
        partial.unlink()
        raise ConnectionError("the content does not match the server's checksum")


def _crc32c(file: Path) -> str:
    """The file's checksum in base64, as the `x-goog-hash` header gives it."""
    checksum = google_crc32c.Checksum()
    with file.open("rb") as stream:
        while chunk := stream.read(2**20):
            checksum.update(chunk)
    return base64.b64encode(checksum.digest()).decode()
