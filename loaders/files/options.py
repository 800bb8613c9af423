"""How to reach files behind URLs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from crossfeed.loaders import arguments


@dataclass(frozen=True, kw_only=True)
class Remote:
    """Holds the options for `s3://`, `gs://`, `https://`, `hf://` and other fsspec URLs.

    Args:
        download: Copy each file to the cache folder once and read it there. By default only the
            byte ranges that a batch needs are fetched.
        storage_options: Passed to the fsspec file system: credentials, an endpoint, and so on.
    """

    download: bool = False
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        arguments.flag("download", self.download)
        if not isinstance(self.storage_options, Mapping):
            raise TypeError("storage_options must be a dict")
