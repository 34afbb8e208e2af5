"""Paths and URIs as they may be printed or saved: without passwords, keys or signatures."""

import os
import re

HIDDEN = "***"
# Arrow's settings for a store, and the usual ways to ask a web server for a file's own bytes. Any
# other parameter may be a signature.
_HARMLESS_PARAMETERS = frozenset(
    """allow_bucket_creation allow_bucket_deletion allow_delayed_open endpoint_override location
    project_id region retry_limit_seconds scheme tls_ca_dir_path tls_ca_file_path
    tls_verify_certificates dl download format raw""".split()  # noqa: SIM905
)
_CREDENTIALS = re.compile(
    r"""
    (?:(?<=http://)|(?<=https://)) [^/\n]* @  # On the web, a user's name alone may be a token.
    | (?<=://) [^/:\n]* : [^/\n]* @           # A name and a password.
    | (?<=://) [^/:\[\s]* : (?!:|\d*/) \S*? @ # A password with a slash in it, as S3's keys have.
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Outside the web, a `?` that no `name=` follows is a glob's.
_QUERY_START = r"(https?://[^?\s]*)\?|\?(?=[\w.-]+=)"
_QUERY = re.compile(rf"""(?:{_QUERY_START})([^\s'"]+?)(?=[:,.)]*(?:[\s'"]|$))""", re.IGNORECASE)


def without_secrets(text: str | os.PathLike[str]) -> str:
    """An address, or a message with addresses in it, with `HIDDEN` in the place of each secret."""
    text = os.fspath(text)
    if "://" not in text:
        return text
    return _QUERY.sub(_hidden_query, _CREDENTIALS.sub(f"{HIDDEN}@", text))


def _hidden_query(match: re.Match[str]) -> str:
    parameters = match[2].split("&")
    kept = [each for each in parameters if each.partition("=")[0] in _HARMLESS_PARAMETERS]
    if len(kept) < len(parameters):
        kept.append(HIDDEN)
    return f"{match[1] or ''}?{'&'.join(kept)}"


def has_lost_secrets(address: str) -> bool:
    """Whether `without_secrets` took something out of this address."""
    lost = (f"?{HIDDEN}", f"&{HIDDEN}")
    return "://" in address and (f"://{HIDDEN}@" in address or address.endswith(lost))


def split_query(address: str) -> tuple[str, str]:
    """The address up to its query, and the query with its `?`. A local path has no query."""
    start = re.search(_QUERY_START, address, re.IGNORECASE) if "://" in address else None
    end = start.end() - 1 if start else len(address)
    return address[:end], address[end:]


def bare(address: str | os.PathLike[str]) -> str:
    """The address with neither credentials nor a query, so that it ends as the file's name does."""
    without_query, _ = split_query(_CREDENTIALS.sub("", os.fspath(address)))
    return without_query


def joined(address: str, name: str) -> str:
    """The address of `name` in the folder at `address`."""
    folder, query = split_query(address)
    return f"{folder.rstrip('/')}/{name}{query}"
