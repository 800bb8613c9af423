"""Notice paths that lead into stores, past the genes, categories or coordinates to compare."""

import os
import warnings
from collections.abc import Sequence

from crossfeed.errors import DataError, DataWarning, callers_level, listing
from crossfeed.loaders.zarr.index import ZarrFile
from crossfeed.loaders.zarr.nodes import Array
from crossfeed.loaders.zarr.stores import LocalFolder, is_store

_WHOLE = (None, "anndata", "MuData")


def report_joined_parts(files: Sequence[ZarrFile], conventions: bool | None) -> None:
    """Warns if parts of several stores are joined, or raises with `conventions=True`."""
    if conventions is False or len(files) < 2:
        return
    parts = {_above(file): repr(file.source.name) for file in files if _is_described_above(file)}
    if len(parts) < 2:
        return
    message = (
        f"{listing([*parts.values()], most=3)} are parts of larger stores, so their genes, "
        "categories or coordinates cannot be compared. Give the stores as paths, and the rest as "
        "the key, such as open_zarr('*.zarr', 'X'). To join them unchecked, pass conventions=False."
    )
    if conventions:
        raise DataError(message)
    warnings.warn(message, DataWarning, stacklevel=callers_level())


def _above(file: ZarrFile) -> str:
    name = file.source.name
    return os.path.dirname(os.path.realpath(name) if file.source.local_path else name.rstrip("/"))


def _is_described_above(file: ZarrFile) -> bool:
    root, above = file.tree.node(""), _above(file)
    is_local = isinstance(file.source, LocalFolder)
    if root is None or not (is_store(above) if is_local else ".zarr/" in f"{above}/"):
        return False
    if root.attrs.get("encoding-type") not in _WHOLE:
        return True
    # The first axis usually holds the samples, whose coordinates differ from store to store.
    named = filter(None, root.dimensions[1:] if isinstance(root, Array) else ())
    return any(not is_local or is_store(os.path.join(above, name)) for name in named)
