"""Make an entry of the cache folder once, and so that nobody sees half of it."""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

_LONG_AGO = (10**9, 10**9)


@contextlib.contextmanager
def atomic_write(final: Path) -> Iterator[Path]:
    """An empty folder beside `final`, for one process at a time. It is removed afterwards.

    Ranks that start together thus work once. Without file locks each does, which is as correct.
    """
    final.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{final.name}.partial-"
    with final.with_name(f".{final.name}.lock").open("a") as lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in final.parent.glob(f"{prefix}*"):
                shutil.rmtree(abandoned)
        draft = final.with_name(prefix + secrets.token_hex(8))
        draft.mkdir()
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def publish(draft: Path, final: Path) -> None:
    try:
        os.rename(draft, final)
    except OSError:
        if not final.is_dir():
            raise


def backdate(path: str | Path) -> None:
    """For a file that will never change. The index of a young file would not be cached."""
    os.utime(path, _LONG_AGO)
