"""Built libraries on disk. A file is named after its key and its checksum, so damage shows."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import platformdirs

from flatgrad.ad.core import files

LIMIT = 256 * 2**20  # bytes; the entries that were used longest ago go first


class CachedLibrary(NamedTuple):
    path: Path
    content: bytes


def _folder() -> Path:
    """The cache, which holds code that will run: no other user may be able to write there."""
    folder = Path(os.environ.get("FLATGRAD_CACHE") or platformdirs.user_cache_dir("flatgrad"), "libraries").absolute()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{folder} is not private")
    return folder


def _name(key: str, content: bytes) -> str:
    return f"{key[:32]}-{hashlib.sha256(content).hexdigest()[:32]}.so"


def find(key: str) -> CachedLibrary | None:
    with contextlib.suppress(OSError):
        folder = _folder()
        for path in [folder / name for name in os.listdir(folder) if name.startswith(key[:32])]:
            content = path.read_bytes()
            if path.name == _name(key, content):
                with contextlib.suppress(OSError):
                    os.utime(path)
                return CachedLibrary(path, content)
            path.unlink()
    return None


def store(key: str, content: bytes) -> CachedLibrary | None:
    """None if the cache is full, read-only or not private."""
    with contextlib.suppress(OSError):
        folder = _folder()
        path = folder / _name(key, content)
        if not path.exists():  # another process may have built the same, and be running it
            _evict(folder, LIMIT - len(content))
            with files.scratch(folder.parent, ".saving-") as staging:
                draft = staging / "draft"
                draft.write_bytes(content)
                draft.replace(path)
        return CachedLibrary(path, content)
    return None


def _evict(folder: Path, remaining: int) -> None:
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):
            entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        remaining -= size
        if remaining < 0:
            Path(path).unlink(missing_ok=True)
