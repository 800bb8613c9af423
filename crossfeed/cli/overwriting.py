"""Keep a command from replacing or removing a file that it reads."""

import os
import pkgutil
from collections.abc import Hashable, Iterable
from pathlib import Path

from crossfeed.cli.data import Data
from crossfeed.cli.isolation import StoppedError, isolated
from crossfeed.cli.terminal import RefusalError


def refuse_if_read(outputs: Iterable[Path], data: Data) -> None:
    """Refuses any output that is one of the data's files, or one that those refer to."""
    existing = {_identity(path): str(path) for path in outputs if path.exists()}
    if not existing:
        return
    for file in data.files:
        if file.local_path and (output := existing.get(_identity(file.local_path))):
            raise RefusalError(f"{output!r} is part of the input, which is only ever read.")
    if data.format.linked_files:
        linked_files = pkgutil.resolve_name(data.format.linked_files)
        try:
            links = isolated(lambda: list(linked_files(data.files)))
        except StoppedError as error:
            raise RefusalError(
                f"Nothing is replaced, as the input's links to other files are unknown. {error}"
            ) from error
        for holder, path in links:
            if output := existing.get(_identity(path)):
                raise RefusalError(
                    f"{holder!r} refers to {output!r}, which is thus part of the input, and is "
                    "only ever read. Write to another name."
                )


def _identity(path: str | Path) -> Hashable:
    """Returns what all paths to a file share, even through mounts or in another case.

    Hard links count as different files, since replacing one leaves the data under the other.
    """
    status = os.stat(path)
    return (status.st_dev, status.st_ino) if status.st_nlink == 1 else os.path.realpath(path)
