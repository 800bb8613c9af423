"""What the tests of conventions share. Each imports its library itself, as one session has them."""

import warnings

import pytest

import crossfeed as cf
from crossfeed.loaders.arrays.conventions.convention import unpack
from crossfeed.loaders.arrays.cutting.windows import Windows
from crossfeed.loaders.arrays.keys import Keys
from crossfeed.loaders.arrays.opening import open_reader
from crossfeed.loaders.hdf5.source import Hdf5Files
from tests.support import assert_same


def read(paths, key, **options):
    return cf.open_hdf5(paths, key, **options).read(slice(None))


def meant(paths, key, **options):
    """The values with their convention. Without it they are as stored, and there is one warning."""
    stored = read(paths, key, conventions=False, **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same(read(paths, key, **options), stored)
    assert [each.category for each in caught] == [cf.DataWarning]
    assert "conventions=True" in str(caught[0].message)
    return read(paths, key, conventions=True, **options)


def plain(paths, key, **options):
    """The values of ordinary files, which are the same in any case, and get no warning."""
    stored = read(paths, key, conventions=False, **options)
    for conventions in (None, True):
        assert_same(read(paths, key, conventions=conventions, **options), stored)
    return stored


def refused(paths, key, match, **options):
    read(paths, key, conventions=False, **options)
    with pytest.warns(cf.DataWarning, match=match) as caught:
        read(paths, key, **options)
    assert len(caught) == 1
    with pytest.raises(cf.DataError, match=match):
        cf.open_hdf5(paths, key, conventions=True, **options)


def categories(paths, key, conventions=True):
    windows = Windows(span=1, step=1)
    reader = open_reader(
        Hdf5Files(paths), Keys(key, {}), windows, cf.Limits(), conventions=conventions
    )
    (terms,) = reader.structure.terms
    return dict(unpack(terms.convention.categories or "[]"))
