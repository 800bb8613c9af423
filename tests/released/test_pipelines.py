"""Pipelines give the release's batches, and go on from the release's saved states."""

import json

import pytest

from tests.released import files
from tests.released.pipelines import (
    PIPELINES,
    RESHARDED,
    UNSEEDED,
    advance,
    epochs,
    foreign_features,
    frames,
    hdf5,
    images,
    many_fields,
    records,
    shard,
)
from tests.support import KERAS_BACKEND

PINNED = json.loads(files.PINNED.read_text())
# States were saved on NumPy and load on any backend. JAX's 32-bit types would change the digests.
RESTORED_ON = "numpy" if KERAS_BACKEND == "jax" else KERAS_BACKEND


def place(state):
    """Return a state without its fingerprint, whose wording is free to change."""
    state = json.loads(json.dumps(state))
    del state["pipeline"]
    return state


def assert_goes_on(pipeline, loader, pinned, data):
    loader.load_state_dict(pinned["state"])
    assert pipeline.digest(loader, data) == pinned["rest"]
    assert pipeline.digest(loader, data) == pinned["next"]


def test_every_fixture_has_its_pipeline():
    assert sorted(PINNED) == sorted([*PIPELINES, *UNSEEDED, *RESHARDED])


@pytest.mark.parametrize("name", PIPELINES)
def test_a_seeded_pipeline_gives_the_released_epochs_and_goes_on_from_its_state(data, name):
    pipeline, pinned = PIPELINES[name], PINNED[name]
    dataset = pipeline.build(
        data
    )  # One serves both loaders, since building takes much of the time.
    with pipeline.around(dataset, RESTORED_ON) as restored:
        assert_goes_on(pipeline, restored, pinned, data)
    with pipeline.around(dataset) as loader:
        assert epochs(pipeline, loader, data) == pinned["epochs"]
        assert place(advance(loader)[0]) == place(pinned["state"])


@pytest.mark.parametrize("name", UNSEEDED)
def test_an_unseeded_pipeline_goes_on_with_the_seeds_in_a_released_state(data, name):
    pipeline, pinned = UNSEEDED[name], PINNED[name]
    with pipeline.loader(data, RESTORED_ON) as loader:
        assert_goes_on(pipeline, loader, pinned, data)
        loader.load_state_dict(pinned["state"])
        assert place(loader.state_dict()) == place(pinned["state"])


@pytest.mark.parametrize("name", RESHARDED)
def test_a_released_state_goes_on_with_other_shards(data, name):
    for pipeline, pinned in zip(RESHARDED[name][1:], PINNED[name], strict=True):
        later = pinned["a batch later"]
        assert later["state"]["handovers"]
        with pipeline.loader(data, RESTORED_ON) as loader:
            assert_goes_on(pipeline, loader, pinned, data)
            loader.load_state_dict(pinned["state"])
            assert place(advance(loader, 1)[0]) == place(later["state"])
            loader.load_state_dict(later["state"])
            assert pipeline.digest(loader, data) == later["rest"]


OTHERS = {
    "seed": ("hdf5", hdf5(seed=8)),
    "no seed": ("hdf5", hdf5(seed=None)),
    "shuffle": ("hdf5", hdf5(shuffle="blocks")),
    "key": ("hdf5", hdf5(("x", "label"))),
    "data": ("stream-zlib", records("gzip", shuffle_buffer=4)),
    "the end of a long key": ("hdf5-many-fields", hdf5(many_fields(last_offset=0), shift=1)),
    "shapes": ("hdf5-rows-ragged", hdf5("rows", "kinds.h5", batch_size=3, shapes="pad")),
    "steps": ("hdf5-repeat", hdf5(batch_size=16).then(lambda dataset: dataset.repeat(2))),
    "features": (
        "records-features",
        records("foreign.tfrecord", features=foreign_features() | {"depth": None}),
    ),
    "graph_only": ("stream-gzip", records("gzip", graph_only=True)),
    "preprocessing": ("images-in-memory", images(preprocess="standard")),
    "storage of blocks": ("images-blocks-on-demand", PIPELINES["images-blocks-in-memory"]),
    "crop": ("frames-reader-crop", PIPELINES["frames-graph-crop"]),
    "frames": ("frames-center-crop", frames("large.h5", image_size=(4, 6))),
    "shards of a stream": ("stream-gzip", records("gzip", **shard(0))),
}


@pytest.mark.parametrize("difference", OTHERS)
def test_another_pipeline_refuses_a_released_state(data, difference):
    name, other = OTHERS[difference]
    loader = other.loader(data)
    with pytest.raises(ValueError, match="differs in"):
        loader.load_state_dict(PINNED[name]["state"])


def test_the_long_key_was_cut_short_in_its_state():
    text = PINNED["hdf5-many-fields"]["state"]["pipeline"]["arguments"]
    assert len(text) == 200
    assert "window_z" not in text
