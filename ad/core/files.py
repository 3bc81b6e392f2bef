"""Temporary folders that do not outlast a killed process for long, and replacing files whole."""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_DAY = 86_400  # seconds


def _open_lock(folder: Path) -> int:
    return os.open(folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _sweep(parent: Path, prefix: str) -> None:
    """Remove the folders whose lock nobody holds. A lock may not reach across a cluster, so the folder of another
    machine must also be a day old."""
    for name in [name for name in os.listdir(parent) if name.startswith(prefix)]:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            status, host = (parent / name).lstat(), name.removeprefix(prefix).rpartition("@")[0]
            is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
            if is_ours and (host in ("", os.uname().nodename) or time.time() - status.st_mtime > _DAY):
                stack.callback(os.close, lock := _open_lock(parent / name))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(parent / name, ignore_errors=True)


def _claim(folder: Path, stack: contextlib.ExitStack) -> bool:
    """Lock a new folder until the stack closes. False if another process's sweep got there first."""
    try:
        stack.callback(os.close, lock := _open_lock(folder))
        with contextlib.suppress(OSError):  # where there are no locks, there is no sweep either
            fcntl.flock(lock, fcntl.LOCK_EX)
        return os.path.samestat(os.fstat(lock), (folder / "lock").stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def scratch(parent: Path, prefix: str) -> Iterator[Path]:
    """A temporary folder in ``parent``. Those with this prefix whose process has died are removed first."""
    with contextlib.suppress(OSError):
        _sweep(parent, prefix)
    while True:
        folder = Path(tempfile.mkdtemp(prefix=f"{prefix}{os.uname().nodename}@", dir=parent))
        try:
            with contextlib.ExitStack() as stack:
                if _claim(folder, stack):
                    yield folder
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # NFS would keep a folder that has an open file


@contextlib.contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Yields a temporary path to write for each file. On success these replace the files: all of them, or none."""
    targets = [path.resolve() for path in paths]
    with contextlib.ExitStack() as stack:
        drafts = [stack.enter_context(scratch(target.parent, ".saving-")) / "partial" for target in targets]
        modes = []
        for draft, target in zip(drafts, targets, strict=True):
            draft.touch()
            modes.append((target if target.exists() else draft).stat().st_mode)
        yield drafts
        for draft, mode in zip(drafts, modes, strict=True):
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.chmod(stat.S_IMODE(mode))
        undo = stack.enter_context(contextlib.ExitStack())
        for draft, target in zip(drafts, targets, strict=True):
            if len(targets) > 1 and target.exists():
                undo.callback(os.replace, shutil.copy2(target, draft.with_name("old")), target)
            elif len(targets) > 1:
                undo.callback(target.unlink, missing_ok=True)
            os.replace(draft, target)
        undo.pop_all()
