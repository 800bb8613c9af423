"""Which parts of the package may import which."""

import ast

import pytest

import crossfeed as cf
from tests.support import ROOT, run_python, write_h5

FRAMEWORKS = ("tensorflow", "keras", "jax", "torch")
FILE_FORMATS = ("hdf5", "tfrecord", "images", "files")


def imports_in(folder):
    """Every imported name, with `from a import b` as "a.b"."""
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


def is_under(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize(
    ("folder", "banned"),
    [
        ("loaders", ["jax", "torch"]),
        ("adapters", ["h5py", *(f"crossfeed.loaders.{name}" for name in FILE_FORMATS)]),
    ],
)
def test_layers(folder, banned):
    own = ["crossfeed.errors", "crossfeed.loaders", f"crossfeed.{folder}"]
    found = list(imports_in(folder))
    assert found
    assert [pair for pair in found if is_under(pair[1], banned)] == []
    assert [p for p in found if is_under(p[1], ["crossfeed"]) and not is_under(p[1], own)] == []


def test_importing_indexing_and_decoding_load_no_framework(tmp_path):
    code = f"""
        import sys, numpy as np, crossfeed as cf
        from crossfeed.loaders.hdf5.source import open_reader
        from crossfeed.loaders.arrays.keys import Keys
        from crossfeed.loaders.arrays.table import Windows
        reader = open_reader(
            sys.argv[1], Keys("x", {{}}), Windows(span=1, step=1), cf.Limits()
        )
        print(reader.read(np.array([2, 0]))[0], [m for m in {FRAMEWORKS} if m in sys.modules])
    """
    path = write_h5(tmp_path / "a.h5", {"x": [5, 6, 7]}, compression="gzip")
    assert run_python(code, path).stdout.strip() == "[7 5] []"


def test_every_public_name_exists():
    assert all(getattr(cf, name) for name in cf.__all__)
    with pytest.raises(AttributeError, match="load_hdf"):
        _ = cf.load_hdf
