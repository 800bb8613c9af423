"""Write files and folders as hidden drafts, which get their final names only once complete."""

import contextlib
import glob
import os
import secrets
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import filelock

from crossfeed.errors import DataWarning, callers_level, listing
from crossfeed.loaders.files import writers
from crossfeed.loaders.files.permissions import inherit_permissions

_LONG_AGO = (10**9, 10**9)


@contextlib.contextmanager
def atomic_write(final: Path) -> Iterator[Path]:
    """Yield the path of a draft file, which replaces `final` if the block ends without an error."""
    with drafts_beside(final.parent) as folder:
        yield folder / final.name
        publish({folder / final.name: final}, overwrite=True)


@contextlib.contextmanager
def drafts_beside(final: Path) -> Iterator[Path]:
    """Yield an empty folder on the file system of `final`, and remove it afterwards."""
    nearest = next(path for path in (final, *final.absolute().parents) if path.is_dir())
    try:
        folder = tempfile.TemporaryDirectory(".partial", ".crossfeed-", nearest)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(nearest)) from error
    with folder as name:
        yield Path(name)


@contextlib.contextmanager
def locked_draft(final: Path) -> Iterator[Path]:
    """Yield an empty folder beside `final`, to one process at a time, and remove it afterwards."""
    with claim(final.with_name(f".{final.name}")) as draft:
        draft.mkdir()
        yield draft


@contextlib.contextmanager
def claim(stem: Path, *, wait: bool = True, keep_lock: bool = True) -> Iterator[Path]:
    """Hold `<stem>.lock`, and yield an unused path for a draft, which is removed afterwards.

    Ranks that start together thus work once, and the holder removes the drafts of killed writers.
    Where locks are missing or hold on one node only, several ranks work, each on its own draft,
    which is just as correct.
    Without `wait`, a lock that another writer holds raises `filelock.Timeout`.
    """
    stem.parent.mkdir(parents=True, exist_ok=True)
    # A soft lock would outlive a killed writer. Any thread may end the block.
    lock = filelock.FileLock(f"{stem}.lock", thread_local=False, fallback_to_soft=False)
    draft, owner = Path(f"{stem}.partial-{writers.new_tag()}"), os.getpid()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock.acquire(blocking=wait))
            drafts = stem.parent.glob(f"{glob.escape(stem.name)}.partial*")
            discard(filter(writers.is_abandoned, drafts), owner)
            if not keep_lock:
                stack.callback(discard, [Path(lock.lock_file)], owner)
        except OSError as error:  # If the folder cannot be written, making the draft will say so.
            if isinstance(error, filelock.Timeout):
                raise
        stack.callback(discard, [draft], owner)
        yield draft


def publish(finals: Mapping[Path, Path], overwrite: bool, stale: Sequence[Path] = ()) -> None:
    """Flush the draft files to the disk, and give all of them their final names, or none.

    The `stale` files, which the drafts supersede under other names, are removed in the same step.
    A draft gets the permissions of the file that it replaces, or else of a stale one.
    """
    sync(finals)
    replaced = [final for final in finals.values() if overwrite and os.path.lexists(final)]
    for final in replaced:
        refuse_special(final)
    _warn_of_symlinks(replaced)
    strictest = min(stale, key=lambda path: path.stat().st_mode & 0o077, default=None)
    for draft, final in finals.items():
        if old := final if overwrite and final.exists() else strictest:
            inherit_permissions(draft, old)
    # A kill must leave a set that is visibly incomplete, not old shards among new ones.
    with _set_aside([*replaced, *stale] if len(finals) > 1 or stale else []):
        published = []
        try:
            for draft, final in finals.items():
                final.parent.mkdir(parents=True, exist_ok=True)
                (os.replace if overwrite else _link_if_free)(draft, final)
                published.append(final)
        except BaseException:
            discard(published, os.getpid())
            raise


def publish_folder(draft: Path, final: Path) -> None:
    """Give a draft folder its final name, unless another writer came first."""
    try:
        os.rename(draft, final)
    except OSError:
        if not final.is_dir():
            raise


def sync(paths: Iterable[Path]) -> None:
    """Flush files to the disk, so that a power cut cannot leave their names without their data."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())


def discard(paths: Iterable[Path], owner: int) -> None:
    """Remove files and folders, unless this process is a forked child of the process `owner`."""
    if os.getpid() == owner:
        for path in paths:
            try:
                path.unlink(missing_ok=True)
            except OSError:
                shutil.rmtree(path, ignore_errors=True)


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(f"{str(path)!r} exists. Pass overwrite=True to replace it.") from None


def refuse_special(path: Path) -> None:
    """Raise if the path is a folder, a pipe or a device, which no draft may replace."""
    if path.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder. Give a file's name.")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{str(path)!r} is a pipe or a device. Give a file's name.")


def backdate(path: str | Path) -> None:
    """Make a file that will never change look old, since a young file's index is not cached."""
    os.utime(path, _LONG_AGO)


@contextlib.contextmanager
def _set_aside(paths: Sequence[Path]) -> Iterator[None]:
    """Hide the files, and remove them after the block, or put them back if it fails."""
    hidden = {path: path.with_name(f".crossfeed-{secrets.token_hex(8)}.old") for path in paths}
    try:
        for path, aside in hidden.items():
            os.rename(path, aside)
        yield
    except BaseException:
        for path, aside in hidden.items():
            if os.path.lexists(aside):
                os.rename(aside, path)
        raise
    discard(hidden.values(), os.getpid())


def _warn_of_symlinks(replaced: Sequence[Path]) -> None:
    # Writing through a link would corrupt the stores that DVC and git-annex link into.
    links = [path for path in replaced if path.is_symlink() and path.exists()]
    if links:
        pairs = [f"{str(link)!r} -> {os.path.realpath(link)!r}" for link in links]
        warnings.warn(
            f"A link is replaced by a file, and its target keeps the old data: {listing(pairs)}. "
            "Write to the target's own path to replace that, or remove the link first.",
            DataWarning,
            stacklevel=callers_level(),
        )


def _link_if_free(draft: Path, final: Path) -> None:
    try:
        os.link(draft, final)
    except OSError:  # The name is taken, or the file system has no hard links.
        refuse_existing(final)
        os.rename(draft, final)
