"""What all steps promise."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from crossfeed import steps
from crossfeed.loaders.tfdata.analysis import graphs
from tests.loaders.steps.helpers import Dataset, elements, sequences
from tests.support import counting


def images():
    return Dataset.from_tensor_slices((counting(8, 4, 4, 3), np.arange(8, dtype="int32")))


def all_steps(ds, folder):
    ds = steps.map_fields(ds, {1: lambda label: label % 4})
    ds = steps.rescale(steps.check_range(ds, (0, 999)), (0, 999))
    ds = steps.cache(steps.cache(ds), folder, fill=True)
    ds = steps.resize(ds, (2, 3), method="random_crop", seed=0)
    ds = steps.batch_by_budget(steps.windows(ds, 2), 4).unbatch()
    ds = steps.batch_by_length(ds, 2, boundaries=[3]).unbatch().unbatch()
    ds = steps.prepare(ds, batch_size=4, training=True, augment=keras.layers.RandomFlip(), seed=0)
    return steps.mix(ds, mixup_alpha=1, cutmix_alpha=1, num_classes=4, seed=0)


def test_a_loader_stays_one_all_is_in_the_graph_and_backends_agree(tmp_path):
    loader = all_steps(cf.Loader(images(), "numpy"), tmp_path)
    assert isinstance(loader, cf.Loader)
    assert loader.backend == "numpy"
    operations = {node.op for node in graphs.all_nodes(graphs.dataset_graph(loader.dataset))}
    assert "StatelessRandomGammaV3" in operations
    assert not [name for name in operations if "PyFunc" in name]
    cf.testing.assert_parity(loader.dataset, epochs=1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ds: steps.augment(ds, abs, probability=1.5), "probability.*1.5"),
        (lambda ds: steps.augment(ds, abs, probability=float("nan")), "probability.*nan"),
        (lambda ds: steps.augment(ds, keras.layers.RandomFlip), "RandomFlip"),
        (lambda ds: steps.augment(ds, abs, seed=-1), "seed.*-1"),
        (lambda ds: steps.augment(ds, abs, mask=0), "mask=0"),
        (lambda ds: steps.batch_by_length(ds, 2, boundaries=[8, 4]), r"ascending.*\[8, 4\]"),
        (lambda ds: steps.batch_by_length(ds, [2, 2], boundaries=[4, 8]), r"3 sizes.*\[2, 2\]"),
        (lambda ds: steps.batch_by_length(ds, 0), "batch_size.*0"),
        (lambda ds: steps.batch_by_length(ds, 2, pad_to_boundary=True), "needs boundaries"),
        (lambda ds: steps.batch_by_length(ds, 2, padding_values={1: 0.5}), "int32.*0.5"),
        (lambda ds: steps.batch_by_length(ds, 2, padding_values={1: 2**40}), str(2**40)),
        (lambda ds: steps.batch_by_length(ds, 2, length=1), "only scalars"),
        (lambda ds: steps.batch_by_length(ds, 2, report="masks"), "'masks'"),
        (lambda ds: steps.batch_by_budget(ds, 0), "budget.*0"),
        (lambda ds: steps.batch_by_budget(ds, {"nodes": 5}), "no field 'nodes'.*0, 1"),
        (lambda ds: steps.cache(ds, "s3://bucket/cache"), "local folder.*s3"),
        (lambda ds: steps.cache(ds, __file__), "is a file"),
        (lambda ds: steps.cache(ds, key=3), "key.*3"),
        (lambda ds: steps.map_fields(ds, {2: abs}), "no field 2"),
        (lambda ds: steps.map_fields(ds, abs), "must map fields"),
        (lambda ds: steps.mix(ds.batch(2), mixup_alpha=-1), "mixup_alpha.*-1"),
        (lambda ds: steps.mix(ds, mixup_alpha=1), "Batch first"),
        (lambda ds: steps.mix(ds.map(lambda x, _: (x, x)).batch(2), cutmix_alpha=1), "masks"),
        (lambda ds: steps.prepare(ds, batch_size=2, training="train"), "training.*'train'"),
        (lambda ds: steps.prepare(ds, batch_size=2, training=False, repeat=0), "repeat.*0"),
        (lambda ds: steps.prepare(ds, batch_size=2, training=False, augment=[3]), "got 3"),
        (lambda ds: steps.prepare(ds, batch_size=2, training=False, length="x"), "no field 'x'"),
        (lambda ds: steps.prepare(ds, batch_size=2, training=True, shard_index=1), "shard_index"),
        (lambda ds: steps.rescale(ds, (1, 0)), r"source.*\(1, 0\)"),
        (lambda ds: steps.resize(ds, (2, 2), axes=(0, 3)), r"axes=\(0, 3\)"),
        (lambda ds: steps.resize(ds, (2, 2), method="crop"), "'crop'"),
        (lambda ds: steps.windows(ds, 0), "size.*0"),
        (lambda ds: steps.windows(ds, 2, targets="last"), "'last'"),
        (lambda ds: steps.windows([1, 2], 2), "got list"),
    ],
)
def test_bad_arguments_fail_when_the_step_is_built(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(images())


def test_prepare_pads_only_on_request():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Cannot .*batch"):
        elements(steps.prepare(sequences([1, 2]), batch_size=2, training=False))
