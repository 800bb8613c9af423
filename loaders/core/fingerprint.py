"""Sums up in a few short texts which samples a pipeline puts at which positions.

Saved states hold these texts, so they are a stored format: see docs/topics/stored_formats.md. They
leave out defaults, folders and times, and name nothing that is private.
"""

import dataclasses
import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from crossfeed.loaders.core.ordering.order import Order, Seed
from crossfeed.loaders.files.base import SourceFile, spread
from crossfeed.loaders.files.names import distinct_names

VERSION = 2
DIVISION = (
    *("batch_size", "drop_remainder", "num_shards", "shard_index"),
    *("even", "last_batch", "repeated"),
)
"""The entries that say how the samples are handed out, and not which there are."""

_MAX_CHARACTERS = {"arguments": 200, "steps": 80}
_MAX_OTHER_CHARACTERS = 32
_PROBED_FILES = 16

Fact = tuple[str, object]
"""The name of an entry, and a value that goes into its text."""


@dataclass(frozen=True)
class Call:
    """A name with arguments. Its text leaves out those that are None or False."""

    name: str
    arguments: Mapping[str, object]


@dataclass(frozen=True)
class Unknown:
    """Stands for something that could change unnoticed, so that `steps.cache` needs a key."""

    reason: str
    """Completes "The pipeline ...", as in "reads a virtual dataset"."""


class Verbatim(str):
    """Text that is shown without quotes."""


@dataclass(frozen=True)
class Fingerprint:
    """All that decides a loader's samples besides their order. Caches are named after it too."""

    files: Sequence[SourceFile]
    """Each file that is read, in order."""
    calls: tuple[Call, ...]
    """The loader and what was applied to it, with each argument that selects or converts samples.
    Arguments are containers, public dataclasses, slices, arrays, dtypes, scalars or `Unknown`."""
    version_1: object = None
    """The arguments as version 1 spelt them, or None for samples that it could not have loaded."""

    def then(self, call: Call, version_1: object = None) -> "Fingerprint":
        """Returns the fingerprint of these samples after one more call."""
        return Fingerprint(self.files, (*self.calls, call), version_1)

    def facts(self, order: Order, total: int | None, version: int) -> Iterator[Fact]:
        yield "samples", total
        yield "data", Verbatim(_of_files(self.files, version))
        if version == 1 and self.version_1 is not None:
            yield "arguments", self.version_1
        else:
            yield "arguments", Verbatim(".".join(map(text_of, self.calls)))
        yield "shuffle", order.shuffle if isinstance(order.shuffle, str) else bool(order.shuffle)
        if order.batch_size is not None:
            yield "batch_size", order.batch_size
            yield "drop_remainder", bool(order.drop_remainder)
        yield "num_shards", order.num_shards
        yield "shard_index", order.shard_index


def summary(facts: Iterable[Fact], seeds: Sequence[Seed]) -> dict[str, str]:
    """Joins the facts of a pipeline, from its first stage to its last, into one text per entry."""
    found: defaultdict[str, list[str]] = defaultdict(list)
    for name, value in (*facts, *(("seed", seed.given) for seed in seeds)):
        found[name].append(text_of(value))
    return {
        name: _shortened(", ".join(texts), _MAX_CHARACTERS.get(name, _MAX_OTHER_CHARACTERS))
        for name, texts in found.items()
    }


def text_of(value: Any) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Verbatim | np.dtype):
        return str(value)
    if isinstance(value, Unknown):
        return ""
    if isinstance(value, Call):
        texts = {name: text_of(each) for name, each in value.arguments.items()}
        given = (f"{name}={text}" for name, text in texts.items() if text not in _NOT_GIVEN)
        return f"{value.name}({','.join(given)})"
    if isinstance(value, np.ndarray):
        return array_digest(value)
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{text_of(k)}:{text_of(v)}" for k, v in value.items())) + "}"
    if isinstance(value, list | tuple):
        return f"({','.join(map(text_of, value))})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return f"{type(value).__name__}({','.join(_given_fields(value))})"
    if isinstance(value, bytes | float | int | range | slice | str | type(None) | type(...)):
        return ascii(value)
    return value.__name__ if isinstance(value, type) else type(value).__name__


_NOT_GIVEN = ("", "None", "False")


def _given_fields(value: Any) -> Iterator[str]:
    for field in dataclasses.fields(value):
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        text = text_of(getattr(value, field.name))
        if text != text_of(default) and not (default is None and text in ("{}", "()")):
            yield f"{field.name}={text}"


def _of_files(files: Sequence[SourceFile], version: int) -> str:
    """Hashes all names, and the size and some bytes of some files. The folder plays no part."""
    paths = [file.name.partition("?")[0] for file in files]
    names = distinct_names(paths) if version > 1 else list(map(posixpath.basename, paths))
    parts: list[str | bytes] = [*names] if len(files) > 1 else []
    for file in (files[index] for index in spread(len(files) - 1, _PROBED_FILES) if files):
        parts += file.excerpt()
    return short_digest(*parts)


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 15]}...{short_digest(text)}"


def array_digest(value: Any) -> str:
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    content = repr(array.tolist()) if array.dtype.hasobject else array.tobytes()
    return short_digest(str(array.shape), content)


def short_digest(*parts: str | bytes) -> str:
    return digest(*parts)[:12]


def digest(*parts: bytes | str) -> str:
    """Hashes the parts so that it also matters where one ends and the next begins."""
    result = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        result.update(len(data).to_bytes(8, "little"))
        result.update(data)
    return result.hexdigest()
