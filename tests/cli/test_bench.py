import dataclasses
import re

import numpy as np
import pytest

import crossfeed as cf
from crossfeed.cli.commands.bench import Storage, Timing, diagnose
from tests.cli.common import pasted
from tests.cli.test_image_folders import write_classes
from tests.loaders.arrays.sparse.common import counts, write_h5ad
from tests.support import assert_same, write_h5


@pytest.mark.parametrize("path", ["a.h5", "a.tfrecord"])
def test_samples_and_megabytes_agree(run, tmp_path, path):
    images = np.zeros((9, 500, 500), np.float32)  # A megabyte each.
    write_h5(tmp_path / "a.h5", {"x": images})
    cf.write_tfrecord("a.tfrecord", ({"x": image} for image in images))
    out = run("bench", path, "--seconds=0.01", "--batch-size=4").out
    rows = [re.split(" {2,}", line) for line in out.split("\n\n")[1].splitlines()[1:]]
    assert [rows[0][0], rows[1][0]] == ["batch_size=4, shuffle=True", "shuffle=False"]
    for _, samples, megabytes, *_ in rows:
        samples, megabytes = (float(text.replace(",", "")) for text in (samples, megabytes))
        assert samples == pytest.approx(megabytes, abs=0.6)
    assert re.search(r"\nBottleneck\n  \w.*\n\nWhat to change\n  \w", out)
    assert len(eval(out.split("The first run\n")[1])) == 3


@pytest.mark.parametrize("path", ["a.npy", "a.zarr", "a.h5ad", "pets"])
def test_it_times_the_call_that_inspect_prints(run, tmp_path, path):
    if path == "a.npy":
        np.save(path, counts(4))
    elif path == "a.zarr":
        pytest.importorskip("zarr").create_array(path, data=counts(4))
    elif path == "a.h5ad":
        write_h5ad(tmp_path / path, counts(4))
    else:
        write_classes(tmp_path / path)
    out = run("bench", path, "--seconds=0.01").out
    assert ", 4 samples, " in out
    assert_same(list(eval(out.split("The first run\n")[1])), pasted(run("inspect", path).out)[0])


def timing(rate=1000, cpus=1.9, disk=0):
    return Timing(
        samples=rate,
        batches=10,
        delivered_bytes=10**6,
        seconds=1,
        cpu_seconds=cpus,
        disk_bytes=disk,
        first_batch_seconds=0.1,
    )


@pytest.mark.parametrize(
    ("storage", "first", "cause", "remedy"),
    [
        ({"over_read": 50, "compression": "gzip"}, timing(), "50 times", "crossfeed convert"),
        ({"is_remote": True}, timing(cpus=0.1), "The network", "download=True"),
        ({"compression": "gzip"}, timing(cpus=0.2, disk=10**8), "The disk", "faster, local disk"),
        ({"compression": "gzip"}, timing(disk=10**8), "Decompressing gzip", "lz4"),
        ({"compression": "GZIP", "format": "tfrecord"}, timing(), "Decompressing", "Unpack"),
        ({"decodes_images": True, "slow_keys": ["x"]}, timing(), "Decoding images", "steps.cache"),
        ({"slow_keys": ["x"]}, timing(cpus=1), "h5py, which reads x", "crossfeed convert"),
        ({"samples": 10}, timing(), "Starting passes", "this small"),
        ({}, timing(), "Copying bytes", "Nothing that was tried"),
    ],
)
def test_the_bottleneck(storage, first, cause, remedy):
    storage = Storage(**{"format": "hdf5", "samples": 10**6} | storage)
    bottleneck, (advice,) = diagnose(storage, first, first, {}, cpus=2)
    assert cause in bottleneck
    assert remedy in advice


def test_only_a_clear_gain_over_the_warm_run_is_advised():
    changes = {"shuffle=False": timing(9000), "threads": timing(2200), "batch_size=8": timing(5000)}
    storage = Storage(format="hdf5", samples=10**6)
    bottleneck, advice = diagnose(storage, timing(1000), timing(2000), changes, cpus=2)
    assert "each batch" in bottleneck
    assert advice == ["Pass batch_size=8: 2.5 times as fast here."]


def test_a_run_that_was_mostly_its_start_gives_no_verdict():
    short = dataclasses.replace(timing(), first_batch_seconds=0.75)
    storage = Storage(format="hdf5", samples=10**6)
    bottleneck, advice = diagnose(storage, short, short, {"batch_size=8": timing(8000)}, cpus=2)
    assert bottleneck.startswith("Unknown")
    assert advice == ["Measure again with --seconds 8."]
