"""Batches of NumPy's files and arrays: their memory, their states, and very many of them."""

import numpy as np
import pytest

import crossfeed as cf
from tests.loaders.npy.test_files import TOKENS, X, Y
from tests.support import assert_same


@pytest.mark.parametrize("values", [X, X[::-1], Y, np.ma.array(X)])
def test_nothing_that_is_delivered_shares_memory(values):
    source = cf.open_arrays(values)
    whole = cf.open_arrays(values, axis=None)
    with cf.Batches(source, "numpy", batch_size=6) as batches:
        for delivered in (source[0], source.read(slice(None)), whole[0], *batches):
            assert not np.shares_memory(delivered, values)


def test_a_state_fits_only_the_same_values():
    def batches(values):
        return cf.Batches(cf.open_arrays(values), "numpy", batch_size=2, shuffle=True, seed=0)

    state = batches(X).state_dict()
    batches(np.asfortranarray(X)).load_state_dict(state)
    with pytest.raises(ValueError, match="arguments"):
        batches(X[::-1]).load_state_dict(state)
    labels = np.zeros(100_000, "int64")
    for one, other in [
        (labels, np.where(np.arange(100_000) == 5000, 1, labels)),
        (labels.view("M8[s]"), labels.view("M8[ms]")),
    ]:
        with pytest.raises(ValueError, match="arguments"):
            batches(other).load_state_dict(batches(one).state_dict())


def test_nine_billion_tokens_start_and_resume(tmp_path):
    count, tail = 9 * 10**9, np.arange(1025, dtype="uint16")
    with (tmp_path / "tokens.bin").open("wb") as file:
        file.seek(2 * (count - len(tail)))
        file.write(tail.data)
    key = cf.Field("/", frames=1025), cf.Origin()
    source = cf.open_npy(tmp_path, key, raw=TOKENS, shift=1)
    assert len(source) == count - 1024
    assert_same(source[-1][0], tail)
    with pytest.raises(ValueError, match="skip_frames and max_frames"):
        source.split([0.9, 0.1], by="time")

    def batches():
        return cf.Batches(source, "numpy", batch_size=32, shuffle="lazy", seed=0)

    with batches() as first, batches() as resumed:
        running = iter(first)
        assert next(running)[1]["frame"].max() > 2**32
        resumed.load_state_dict(first.state_dict())
        assert_same(next(iter(resumed)), next(running))
