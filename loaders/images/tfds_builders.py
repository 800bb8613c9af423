"""Find or prepare a TFDS dataset, without TFDS's look-ups on Google Cloud."""

import contextlib
import difflib
import importlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crossfeed.errors import DataError, listing, printable

Location = str | os.PathLike[str]

_INFO = "dataset_info.json"
_NAME = re.compile(r"[A-Za-z]\w*(/[\w.\-=,+]+)?(:[\w.*]+)?")
_switch = threading.RLock()


@contextlib.contextmanager
def tfds_offline() -> Iterator[Any]:
    """Import TFDS, and keep it from asking its bucket about datasets. It has no switch for that."""
    try:
        tfds = importlib.import_module("tensorflow_datasets")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "A source that is no folder of images is looked up in TFDS, which is not installed. "
            'Check the path, or run: pip install "crossfeed[tfds]"',
            name=error.name,
        ) from error
    bucket: Any = importlib.import_module("tensorflow_datasets.core.utils.gcs_utils")
    with _switch:
        before, bucket._is_gcs_disabled = bucket._is_gcs_disabled, True
        try:
            yield tfds
        finally:
            bucket._is_gcs_disabled = before


def local_folder(source: Location) -> Path | None:
    """Return the folder that `source` names, or None if it can only be a dataset's name."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise TypeError(f"source must be a dataset's name or a folder, got {source!r}")
    path = Path(os.path.abspath(os.path.expanduser(os.fsdecode(source))))
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"source must be a folder, but {str(path)!r} is a file. Unpack it first.")
    if isinstance(source, str) and _NAME.fullmatch(source):
        return None
    raise FileNotFoundError(f"{source!r} is neither a local folder nor the name of a dataset.")


def prepared_in(folder: Path) -> Path | None:
    """Find the prepared dataset that is this folder, or is the only version below it."""
    for pattern in (_INFO, f"*/{_INFO}", f"*/*/{_INFO}"):
        found = sorted(p.parent for p in folder.glob(pattern) if "incomplete" not in p.parent.name)
        if len(found) > 1:
            shown = listing([repr(str(path)) for path in found])
            raise ValueError(f"{str(folder)!r} holds several TFDS datasets. Pass one of {shown}.")
        if found:
            return found[0]
    return None


def builder_in(folder: Path) -> Any:
    with tfds_offline() as tfds:
        try:
            return tfds.builder_from_directory(str(folder))
        except ImportError:
            raise
        except Exception as error:  # TFDS passes on whatever its parsers raise.
            raise DataError(
                f"TFDS cannot read the description in {str(folder)!r}: {printable(error)}. "
                "Prepare the dataset again."
            ) from error


def builder_named(name: str, data_dir: Location | None, download: bool) -> Any:
    where = None if data_dir is None else os.path.expanduser(os.fsdecode(data_dir))
    with tfds_offline() as tfds:
        try:
            builder = tfds.builder(name, data_dir=where, try_gcs=False)
        except tfds.core.registered.DatasetNotFoundError:
            known = [*tfds.list_builders(with_community_datasets=False), "tiny_imagenet"]
            close = difflib.get_close_matches(name, [*known, "imagewoof"], n=1)
            raise FileNotFoundError(
                f"{name!r} is neither a folder nor a dataset that TFDS knows or has prepared."
                + "".join(f" Did you mean {match!r}?" for match in close)
            ) from None
        if not builder.is_prepared():
            if not download:
                raise FileNotFoundError(
                    f"{name!r} is not prepared in {str(builder.data_dir)!r}. Pass download=True, "
                    "or the data_dir that holds it."
                )
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
        return builder
