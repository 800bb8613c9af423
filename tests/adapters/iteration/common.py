"""The one check that every resumable pipeline passes."""

import itertools
import json

import numpy as np

import crossfeed as cf
from tests.support import aged, assert_same, batches, write_h5


def hdf5(folder, count=23, **options):
    path = folder / f"{count}.h5"
    if not path.exists():
        write_h5(path, {"n": np.arange(count, dtype=np.int32)}, chunks=(min(count, 4),))
    return cf.load_hdf5(path, "n", **{"batch_size": 3, "shuffle": True, "seed": 7, **options})


def records(folder, count=23, compression=None, **options):
    path = folder / f"{count}-{compression}.tfrecord"
    if not path.exists():
        cf.write_tfrecord(path, ({"n": n} for n in range(count)), compression=compression)
        aged(path)
    dataset = cf.load_tfrecord(path, **{"batch_size": 3, "shuffle": True, "seed": 7, **options})
    return dataset.map(lambda example: example["n"])


def take(iterator, count):
    return [cf.testing.to_numpy(batch) for batch in itertools.islice(iterator, count)]


def stored(state):
    text = json.dumps(state)
    assert len(text) < 1000
    return json.loads(text)


def state_after(loader, count):
    take(iter(loader), count)
    return stored(loader.state_dict())


def assert_resumes(build, stop, most=40, backends=("numpy", "numpy")):
    """Stop in the second epoch. The run that simply goes on is the answer."""

    def loader(backend):
        built = build()
        return built if isinstance(built, cf.Loader) else cf.Loader(built, backend)

    unbroken, resumed = map(loader, backends)
    take(iter(unbroken), most)
    iterator = iter(unbroken)
    take(iterator, stop)
    resumed.load_state_dict(stored(unbroken.state_dict()))
    rest = take(iterator, most)
    assert_same(take(iter(resumed), most), rest)
    assert_same(take(iter(resumed), most), take(iter(unbroken), most))
    return rest


def rest_of(dataset, state, **options):
    loader = cf.Loader(dataset, "numpy", **options)
    loader.load_state_dict(state)
    return batches(loader)
