"""A call of a loader, which can be both run and printed as the Python that makes it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import optree

import crossfeed as cf
from crossfeed.errors import printable

_LINE = 100
_INDENT = "    "
_ORDER = {"batch_size": 32, "shuffle": True, "seed": 0}


@dataclass(frozen=True)
class Call:
    name: str  # A public name of crossfeed.
    arguments: Sequence[Any] = ()
    options: dict[str, Any] = field(default_factory=dict)
    doubts: Sequence[str] = ()  # Why it may not be the call that the user wants.

    def with_options(self, **options: Any) -> "Call":
        return dataclasses.replace(self, options=self.options | options)

    @property
    def opens_source(self) -> bool:
        return self.name.startswith("open_")

    def without_order(self) -> "Call":
        options = {name: value for name, value in self.options.items() if name not in _ORDER}
        return dataclasses.replace(self, options=options)

    def batched(self, source: Any = None) -> "Call":
        """Returns the call that makes the batches. `source` stands in for an `open_*`."""
        if not self.opens_source:
            return self
        order = {name: self.options[name] for name in _ORDER}
        return Call("Batches", (source or self.without_order(), "numpy"), order)

    def run(self) -> Any:
        return getattr(cf, self.name)(*evaluated(self.arguments), **evaluated(self.options))


@dataclass(frozen=True)
class HasKey:
    """A `file_filter` that keeps the files that hold `key`, and prints as a lambda."""

    key: str

    def __call__(self, file: Any) -> bool:
        return self.key in file

    def __repr__(self) -> str:
        return f"lambda file: {source(self.key)} in file"


@dataclass(frozen=True)
class _Variable:
    name: str

    def __repr__(self) -> str:
        return self.name


def evaluated(value: Any) -> Any:
    return optree.tree_map(lambda each: each.run() if isinstance(each, Call) else each, value)


def source(value: Any, indent: str = "", taken: int = 0) -> str:
    """Returns the value as Python, wrapped to fit after `taken` columns of the first line."""
    if isinstance(value, Call):
        named = [(f"{name}=", each) for name, each in value.options.items()]
        start, items, end = f"cf.{value.name}(", [("", a) for a in value.arguments] + named, ")"
    elif isinstance(value, dict):
        start, items, end = "{", [(f"{source(name)}: ", each) for name, each in value.items()], "}"
    elif isinstance(value, list | tuple):
        start, end = "[]" if isinstance(value, list) else "()"
        items = [("", each) for each in value]
    else:
        return _literal(value)
    comma = "," if isinstance(value, tuple) and len(value) == 1 else ""
    line = start + ", ".join(label + source(each) for label, each in items) + comma + end
    if taken + len(line) <= _LINE and "\n" not in line:
        return line
    inner = indent + _INDENT
    lines = [f"{inner}{label}{source(each, inner, len(inner + label))},\n" for label, each in items]
    return f"{start}\n{''.join(lines)}{indent}{end}"


def program(call: Call) -> str:
    """Returns a whole script that makes the call and loops over its batches."""
    if call.opens_source:
        head, made = "source = ", call.without_order()
        loop = f'{source(call.batched(_Variable("source")))}:  # or "jax", "torch"'
    else:
        head, made = "dataset = ", call
        loop = 'cf.Loader(dataset, "numpy"):  # or "jax", "torch", "tensorflow"'
    doubts = "".join(f"# Unsure: {printable(doubt)}\n" for doubt in call.doubts)
    return (
        f"import crossfeed as cf\n\n{doubts}{head}{source(made, taken=len(head))}\n"
        f"for batch in {loop}\n{_INDENT}...\n"
    )


def _literal(value: Any) -> str:
    text = "..." if value is ... else repr(value)
    is_plain_string = isinstance(value, str) and "'" not in value and '"' not in value
    return f'"{text[1:-1]}"' if is_plain_string else text


def training_call(name: str, paths: Sequence[str], *arguments: Any, **options: Any) -> Call:
    """Returns a call with a shuffled order, which for an `open_*` goes to `Batches`."""
    where = paths[0] if len(paths) == 1 else list(paths)
    return Call(name, (where, *arguments), _ORDER | options)
