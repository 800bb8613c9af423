"""Describe to the finder how the files of a format are recognised."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from crossfeed.loaders.files.base import SourceFile


@dataclass(frozen=True, kw_only=True)
class FileKind:
    """Says which of a folder's files have a format."""

    has_name: Callable[[str], bool]
    nothing_found: str
    """The message for a `{path}` that has no such file among its `{count}`."""
    has_content: Callable[[SourceFile], bool] | None = None
    signature: bytes = b""
    """The first bytes of such a file, by which it is known inside a compressed one."""
    any_name: bool = False
    """Files are chosen by their content even where others have the usual names."""
    whole_sets: bool = False
    """A shard that is missing from a local folder is an error, and not only a warning."""


def ending_in(suffixes: Collection[str]) -> FileKind:
    """Returns the kind of file that has one of these suffixes, which are lower case."""
    endings = tuple(suffixes)
    return FileKind(
        has_name=lambda name: name.lower().endswith(endings),
        nothing_found=f"Found no files ending in {', '.join(endings)} under {{path!r}}. "
        "Name files with other endings directly, or with a glob.",
    )
