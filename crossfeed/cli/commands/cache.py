"""`crossfeed cache`: list and clear what the package has stored, and nothing else."""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from crossfeed.cli import terminal
from crossfeed.cli.formats import FORMATS
from crossfeed.cli.terminal import say, size_text
from crossfeed.loaders.files.cache_folder import cache_folder

KINDS = {
    **{f"{row.name}-index": row.index for row in FORMATS.values() if row.index},
    "foreground-index": "Where the foreground of masks lies, for patches",
    "downloads": "Copies of remote files",
    "archives": "Downloaded image sets",
    "images": "Decoded images, their statistics and ZCA",
}
# The folder may be one that the user also keeps other things in.
_OWN_NAME = re.compile(rf"({'|'.join(KINDS)})-v[0-9]+(\.sqlite(-journal|-wal|-shm)?)?")


def list_cache(as_json: bool) -> None:
    sizes = {kind: [n for path in _entries([kind]) for n in _sizes(path)] for kind in KINDS}
    if as_json:
        kinds = {kind: {"files": len(each), "bytes": sum(each)} for kind, each in sizes.items()}
        terminal.say_json({"version": 1, "folder": str(cache_folder()), "kinds": kinds})
        return
    say(f"{cache_folder()}: {size_text(sum(map(sum, sizes.values())))}", bold=True)
    rows = [
        {"kind": kind, "files": f"{len(n):,}", "size": size_text(sum(n)), "holds": KINDS[kind]}
        for kind, n in sizes.items()
    ]
    terminal.table(rows)


def clear_cache(kinds: Collection[str]) -> None:
    freed = 0
    for path in _entries(kinds):
        freed += sum(_sizes(path))
        # A link to a larger disk stays, and so keeps doing its job.
        for each in list(path.iterdir()) if path.is_symlink() and path.is_dir() else [path]:
            if each.is_dir() and not each.is_symlink():
                shutil.rmtree(each)
            else:
                each.unlink(missing_ok=True)
    say(f"Freed {size_text(freed)} in {cache_folder()}.")


def _entries(kinds: Collection[str]) -> list[Path]:
    paths = sorted(cache_folder().iterdir()) if cache_folder().is_dir() else []
    return [path for path in paths if (own := _OWN_NAME.fullmatch(path.name)) and own[1] in kinds]


def _sizes(path: Path) -> Iterator[int]:
    below = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    for file in below if path.is_dir() else [str(path)]:
        with contextlib.suppress(FileNotFoundError):  # Another process may be at work there.
            yield os.lstat(file).st_size
