"""Which parts of the package may import which."""

import ast
import re

import pytest

import crossfeed as cf
from tests.support import ROOT, run_python, write_h5

FRAMEWORKS = ("tensorflow", "keras", "jax", "torch")
FILE_FORMATS = ("zarr", "hdf5", "npy", "tfrecord", "images")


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


def loaders(*names):
    return [f"crossfeed.loaders.{name}" for name in names]


@pytest.mark.parametrize(
    ("folder", "banned"),
    [
        ("loaders", ["jax", "torch"]),
        ("adapters", ["h5py", *loaders(*FILE_FORMATS, "arrays", "files", "steps")]),
        ("loaders/core", ["h5py", "keras", *loaders(*FILE_FORMATS, "arrays", "steps")]),
        ("loaders/files", ["h5py", *FRAMEWORKS, *loaders(*FILE_FORMATS, "arrays", "tfdata")]),
        ("loaders/arrays", ["h5py", *FRAMEWORKS, *loaders(*FILE_FORMATS, "steps", "tfdata")]),
        ("loaders/tfdata", ["h5py", *loaders(*FILE_FORMATS, "arrays", "steps")]),
    ],
)
def test_layers(folder, banned):
    own = ["crossfeed.errors", "crossfeed.loaders", f"crossfeed.{folder}"]
    found = list(imports_in(folder))
    assert found
    assert [pair for pair in found if is_under(pair[1], banned)] == []
    assert [p for p in found if is_under(p[1], ["crossfeed"]) and not is_under(p[1], own)] == []


def test_in_the_core_only_a_sources_dataset_needs_tensorflow():
    found = [
        p for p in imports_in("loaders/core") if is_under(p[1], ["tensorflow", *loaders("tfdata")])
    ]
    assert {name for name, _ in found} == {"source.py"}


def test_only_zeas_folder_knows_its_arguments():
    """One row of HDF5's conventions is the exception, since `load_hdf5` finds zea's tracks."""
    paths = [*(ROOT / "loaders").rglob("*.py"), *(ROOT / "adapters").rglob("*.py")]
    words = re.compile(r"\bzea|image_range|image_size|normalization_range")
    found = [path.relative_to(ROOT) for path in paths if words.search(path.read_text())]
    assert list(map(str, found)) == ["loaders/hdf5/conventions.py"]


def test_importing_indexing_and_decoding_load_no_framework(tmp_path):
    code = f"""
        import sys, crossfeed as cf
        source = cf.open_hdf5(sys.argv[1], "x")
        print(source.read([2, 0]), [m for m in {FRAMEWORKS} if m in sys.modules])
    """
    path = write_h5(tmp_path / "a.h5", {"x": [5, 6, 7]}, compression="gzip")
    assert run_python(code, path).stdout.strip() == "[7 5] []"


def test_every_public_name_exists():
    assert all(getattr(cf, name) for name in cf.__all__)
    with pytest.raises(AttributeError, match="load_hdf"):
        _ = cf.load_hdf
