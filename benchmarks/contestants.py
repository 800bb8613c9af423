"""Each way to turn a workload's files into shuffled float32 batches, with its possible settings."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.h5py_samples import open_samples
from benchmarks.harness import CPUS, data_folder
from benchmarks.workloads import ANGLES, EPISODE_KEYS, KEY, Workload

Setting = dict[str, Any]
BACKENDS = ("numpy", "jax", "torch", "tensorflow")
_MANY = 16  # Threads or workers, for storage that keeps them waiting.
_MAX_ZEA_SAMPLES = 50_000  # It takes seconds to list that many.


def h5py_loop(workload: Workload, **reading: Any) -> Iterator[Any]:
    samples = open_samples(workload, **reading)
    order = np.random.default_rng().permutation(len(samples))
    for start in range(0, len(order), workload.batch_size):
        yield samples.__getitems__(order[start : start + workload.batch_size].tolist())


def torch_loader(workload: Workload, workers: int, **reading: Any) -> Iterable[Any]:
    from torch.utils.data import DataLoader, default_convert

    samples = open_samples(workload, **reading)
    return DataLoader(
        samples, workload.batch_size, shuffle=True, num_workers=workers, collate_fn=default_convert
    )


def grain_loader(workload: Workload, threads: int, **reading: Any) -> Iterable[Any]:
    import grain

    samples = open_samples(workload, **reading)
    batches = grain.MapDataset.source(samples).shuffle(seed=0).batch(workload.batch_size)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    return batches.map(samples.finished).to_iter_dataset(options)


def spdl_loader(workload: Workload, threads: int, **reading: Any) -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    samples, size = open_samples(workload, **reading), workload.batch_size
    order = np.random.default_rng().permutation(len(samples))
    batches = (order[start : start + size].tolist() for start in range(0, len(order), size))
    builder = PipelineBuilder().add_source(batches).pipe(samples.__getitems__, concurrency=threads)
    pipeline = builder.add_sink(2).build(num_threads=threads + 1)
    with pipeline.auto_stop():
        yield from pipeline


def _as_zea_takes_it(workload: Workload, folder: Path) -> Setting:
    options = {
        "file_paths": str(folder),
        "batch_size": workload.batch_size,
        "key": KEY,
        "shuffle": True,
        "image_range": workload.files.value_range,
        "normalization_range": (0, 1),
        "n_frames": workload.frames,
        "overlapping_blocks": workload.frames > 1,
    }
    if size := workload.resize or workload.crop:
        method = "resize" if workload.resize else "random_crop"
        options |= {"image_size": (size, size), "resize_type": method}
    return options


def _folder_for_zea(workload: Workload) -> Path:
    """Links to the files, since zea may write beside them."""
    paths = workload.files.paths()
    folder = data_folder(f"{paths[0].parent.name}-zea")
    for path in paths[: _MAX_ZEA_SAMPLES // workload.windows]:
        if not (folder / path.name).is_symlink():
            (folder / path.name).symlink_to(path)
    return folder


def old_zea(workload: Workload) -> Iterable[Any]:
    from zea.backend.tensorflow.dataloader import make_dataloader

    return make_dataloader(**_as_zea_takes_it(workload, _folder_for_zea(workload)), validate=False)


def new_zea(workload: Workload, threads: int) -> Iterable[Any]:
    from zea import Dataloader

    return Dataloader(
        **_as_zea_takes_it(workload, _folder_for_zea(workload)),
        validate=False,
        convert_to_tensor=False,
        num_threads=threads,
        prefetch_buffer_size=2 * threads,
    )


def tf_data(workload: Workload, pipeline: str) -> Iterable[Any]:
    from benchmarks import tfrecord

    return tfrecord.worm_pipelines(workload.batch_size, workload.endless)[pipeline]


def crossfeed_loader(workload: Workload) -> Iterable[Any]:
    import crossfeed as cf

    paths, size = workload.files.paths(), workload.batch_size
    if workload.is_tfrecord:
        shape = workload.files.shape[1:]
        return cf.Loader(
            cf.wormpose.get_tfrecord_dataset(paths, shape, size, ANGLES, workload.endless)
        )
    if workload.is_episodes:
        keys = tuple(f"data/*/{key}" for key in EPISODE_KEYS)
        windows = {"frames": workload.frames, "shift": 1}
        return cf.Loader(cf.load_hdf5(paths, keys, batch_size=size, shuffle=True, **windows))
    options = _as_zea_takes_it(workload, paths[0].parent)
    return cf.make_dataloader(**options, dataset_repetitions=workload.repeats)


def crossfeed_batches(workload: Workload, backend: str) -> Iterable[Any]:
    import crossfeed as cf

    folder = workload.files.paths()[0].parent
    if workload.is_episodes:
        keys = tuple(f"data/*/{key}" for key in EPISODE_KEYS)
        source = cf.open_hdf5(folder, keys, frames=workload.frames, shift=1)
    else:
        source = cf.open_hdf5(folder, KEY).rescale(workload.files.value_range)
    return cf.Batches(source, backend, batch_size=workload.batch_size, shuffle=True)


def crossfeed_chained(workload: Workload) -> Iterable[Any]:
    loader: Any = crossfeed_loader(workload)
    return loader.map(lambda *parts: parts if len(parts) > 1 else parts[0])


def _batches_settings(workload: Workload) -> list[Setting]:
    suits = not (workload.is_tfrecord or workload.crop or workload.resize)
    return [{"backend": "numpy"}] * suits


def _spdl_settings(workload: Workload) -> list[Setting]:
    counts = [CPUS, _MANY] if workload.is_slow else [1, CPUS]
    return [{"threads": count, **reading} for count in counts for reading in _readings(workload)]


def _readings(workload: Workload) -> list[Setting]:
    if workload.is_tfrecord:
        return []
    if workload.decodes_twice:
        return [{}, {"cache_bytes": 2**30}]
    whole_frames = workload.frames == 1 and not workload.crop
    return [{}, {"grouped": True}] if whole_frames and not workload.is_slow else [{}]


def _torch_settings(workload: Workload) -> list[Setting]:
    counts = [0, CPUS, _MANY] if workload.is_slow else [0, CPUS]
    return [{"workers": count, **reading} for count in counts for reading in _readings(workload)]


def _grain_settings(workload: Workload) -> list[Setting]:
    readings = [reading for reading in _readings(workload) if "grouped" not in reading]
    return [
        {"threads": count, **reading} for count in (0, CPUS, _MANY) for reading in readings[-1:]
    ]


def _old_zea_settings(workload: Workload) -> list[Setting]:
    return [] if workload.is_tfrecord or workload.is_episodes else [{}]


def _new_zea_settings(workload: Workload) -> list[Setting]:
    counts = [CPUS, _MANY] if workload.is_slow else [0, CPUS]
    return [{"threads": count} for count in counts if _old_zea_settings(workload)]


def _tf_data_settings(workload: Workload) -> list[Setting]:
    pipelines = "record by record, parallel map", "tuned, one reader", "tuned, parallel readers"
    return [{"pipeline": name} for name in pipelines if workload.is_tfrecord]


@dataclass(frozen=True)
class Contestant:
    build: Callable[..., Iterable[Any]]
    settings: Callable[[Workload], list[Setting]]
    """Keywords for `build`, of which a trial picks the fastest. None if it cannot take part."""
    module: str
    """Imported before any clock starts. After a colon, it names something in the module."""
    backend: str = "numpy"
    zea: str = ""

    def environment(self) -> dict[str, str]:
        variables = {"KERAS_BACKEND": self.backend}
        if self.zea:
            variables["PYTHONPATH"] = str(Path(os.environ["CROSSFEED_PEERS"], f"zea-{self.zea}"))
        return variables


PEERS = {
    "h5py": Contestant(h5py_loop, _readings, "h5py"),
    "torch": Contestant(torch_loader, _torch_settings, "torch"),
    "grain": Contestant(grain_loader, _grain_settings, "grain"),
    "spdl": Contestant(spdl_loader, _spdl_settings, "spdl.pipeline"),
    "zea-0.0.11": Contestant(
        old_zea, _old_zea_settings, "zea.backend.tensorflow.dataloader", "tensorflow", "0.0.11"
    ),
    "zea-0.1.8": Contestant(new_zea, _new_zea_settings, "zea.data.dataloader", "jax", "0.1.8"),
    "tf.data": Contestant(tf_data, _tf_data_settings, "tensorflow", "tensorflow"),
}
OURS = {
    f"crossfeed-{backend}": Contestant(
        crossfeed_loader, lambda _: [{}], "crossfeed:make_dataloader", backend
    )
    for backend in BACKENDS
}
OTHER_WAYS = {
    "Batches": Contestant(crossfeed_batches, _batches_settings, "crossfeed:Batches"),
    "map": Contestant(crossfeed_chained, lambda _: [{}], "crossfeed:make_dataloader"),
}
CONTESTANTS = PEERS | OURS | OTHER_WAYS
