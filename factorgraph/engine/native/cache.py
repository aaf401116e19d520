"""Compiled kernels on disk. A cache that cannot be used only costs a compile."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

#: The cache is trimmed to this size, least recently used first.
MOST_BYTES = 256 * 2**20
SUFFIX = ".kernel"


def folder() -> Path:
    """Return the cache's folder: ``$FACTORGRAPH_CACHE``, or the user's usual one."""
    import platformdirs

    return Path(os.environ.get("FACTORGRAPH_CACHE") or platformdirs.user_cache_dir("factorgraph"))


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """Return the bytes stored under `key`, or build and store them."""
    if (content := read(key)) is None:
        write(key, content := build())
    return content


def read(key: str) -> bytes | None:
    """Return the bytes stored under `key`, if there are any that can be trusted."""
    with contextlib.suppress(OSError), _path(key).open("rb") as file:
        seal, content = file.read(32), file.read()
        if _private(os.fstat(file.fileno())) and seal == _seal(key, content):
            with contextlib.suppress(OSError):
                os.utime(file.name)
            return content
    return None


def write(key: str, content: bytes) -> None:
    """Store bytes under `key`, if the folder can be written."""
    with contextlib.suppress(OSError):
        _store(_path(key), _seal(key, content) + content)


def _path(key: str) -> Path:
    try:
        path = folder() / (key + SUFFIX)
    except RuntimeError as error:  # how newer versions of platformdirs say that there is no home
        raise OSError from error
    if not (path.is_absolute() or os.environ.get("FACTORGRAPH_CACHE")):
        raise OSError  # with no home to expand "~" to, that would be a folder in the current one
    return path


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _private(status: os.stat_result) -> bool:
    """Tell whether only this user could have written a file: it is about to be run as code."""
    return not hasattr(os, "geteuid") or (
        status.st_uid == os.geteuid() and not status.st_mode & 0o022
    )


def _store(path: Path, content: bytes) -> None:
    import tempfile

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=SUFFIX, delete=False) as file:
        file.write(content)
    Path(file.name).replace(path)
    kept = 0
    entries = [(entry.stat(), entry) for entry in path.parent.glob("*" + SUFFIX)]
    for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
        kept += status.st_size
        if kept > MOST_BYTES:
            entry.unlink(missing_ok=True)
