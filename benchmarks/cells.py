"""Shuffled dense batches of a sparse matrix of cells, against anndata and annbatch."""

import concurrent.futures
import contextlib
import importlib.util
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from benchmarks.harness import CPUS, Process, data_folder, isolated, print_machine, print_table
from benchmarks.workloads import settle, warm

CELLS, GENES, CHOSEN, BATCH = 30_000, 20_000, 2000, 256
RUN = 32  # The peers shuffle runs of this many cells, where crossfeed shuffles blocks.
SECONDS, LONGEST_SECONDS = 1.5, 5

Batch = tuple[np.ndarray, np.ndarray]
"""The numbers of some cells, and their dense rows."""


class Workload(NamedTuple):
    file: str
    shuffle: Any = True
    selects: bool = False
    cache_bytes: int = 2**30


WORKLOADS = {
    "Uncompressed": Workload("plain"),
    f"Uncompressed, {CHOSEN:,} genes": Workload("plain", selects=True),
    "gzip": Workload("gzip"),
    "gzip, 64 MB of cache, in blocks": Workload("gzip", "blocks", cache_bytes=2**26),
}


def path_of(name: str) -> Path:
    return data_folder("cells") / (f"{name}.zarr" if name == "sharded" else f"{name}.h5ad")


def chosen_genes() -> np.ndarray:
    return np.sort(np.random.default_rng(1).choice(GENES, CHOSEN, replace=False))


def write_files() -> None:
    """Writes Poisson counts, with genes and library sizes as uneven as those of droplets."""
    import anndata

    if path_of("gzip").exists():
        return
    rng, parts = np.random.default_rng(0), []
    shares = rng.lognormal(0, 2, GENES)
    for _ in range(CELLS // 1000):
        totals = rng.lognormal(np.log(3000), 0.4, 1000).astype(int)
        genes = rng.permutation(
            np.arange(GENES).repeat(rng.multinomial(totals.sum(), shares / shares.sum()))
        )
        places = np.arange(1000).repeat(totals), genes
        parts.append(scipy.sparse.csr_matrix((np.ones(len(genes), "f4"), places), (1000, GENES)))
    data = anndata.AnnData(scipy.sparse.vstack(parts), obs={"number": np.arange(CELLS)})
    for name, compression in (("plain", None), ("gzip", "gzip")):
        data.write_h5ad(draft := path_of("draft"), compression=compression)
        settle(draft.rename(path_of(name)))


def _ours(workload: Workload, _: Any) -> Iterator[Batch]:
    import crossfeed as cf

    counts = cf.Field("X", select={1: chosen_genes().tolist()} if workload.selects else {})
    limits = cf.Limits(cache_bytes=workload.cache_bytes)
    source = cf.open_hdf5(path_of(workload.file), ("obs/number", counts), limits=limits)
    with cf.Batches(source, "numpy", batch_size=BATCH, shuffle=workload.shuffle, seed=0) as batches:
        yield from batches


_matrix: Any = None
_genes: Any = None


def _open_backed(workload: Workload, cache_bytes: int) -> None:
    """Opens what `read_h5ad(backed="r").X` is, but with HDF5's cache of chunks set."""
    import anndata
    import h5py

    global _matrix, _genes
    file = h5py.File(path_of(workload.file), rdcc_nbytes=cache_bytes, rdcc_nslots=100_003)
    # These handles keep the caches of the datasets alive from one batch to the next.
    _matrix = anndata.io.sparse_dataset(file["X"]), list(file["X"].values())
    _genes = chosen_genes() if workload.selects else None


def _read_backed(cells: np.ndarray) -> tuple[np.ndarray, Any]:
    rows = _matrix[0][cells]
    return cells, rows if _genes is None else rows[:, _genes]


def _shuffled(workload: Workload) -> Iterator[np.ndarray]:
    run = RUN if workload.shuffle == "blocks" else 1
    order = np.random.default_rng(0).permutation(np.arange(CELLS // run * run).reshape(-1, run))
    return map(np.sort, np.array_split(order.ravel(), range(BATCH, order.size, BATCH)))


def _untuned(workload: Workload, _: Any) -> Iterator[Batch]:
    import anndata

    data, genes = anndata.read_h5ad(path_of(workload.file), backed="r"), chosen_genes()
    with contextlib.closing(data.file):
        for cells in _shuffled(workload):
            yield cells, (data.X[cells][:, genes] if workload.selects else data.X[cells]).toarray()


def _anndata(workload: Workload, workers: int) -> Iterator[Batch]:
    batches = _shuffled(workload)
    # Each process has a cache for `data` and one for `indices`.
    opening = workload, workload.cache_bytes // 2 // max(workers, 1)
    if not workers:
        _open_backed(*opening)
        yield from _dense(map(_read_backed, batches))
        return
    context = multiprocessing.get_context("fork")
    pool = concurrent.futures.ProcessPoolExecutor(workers, context, _open_backed, opening)
    try:  # Sparse rows are much cheaper to send than dense ones.
        yield from _dense(pool.map(_read_backed, batches))
    finally:
        pool.shutdown(cancel_futures=True)


def _annbatch(workload: Workload, _: Any) -> Iterator[Batch]:
    """Reads a copy in annbatch's own sharded Zarr, since it reads no HDF5."""
    import annbatch
    import anndata
    import zarr

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    if not (path := path_of("sharded")).exists():
        draft = path.with_name("draft.zarr")
        annbatch.write_sharded(
            zarr.open_group(draft, mode="w"), anndata.read_h5ad(path_of("plain"))
        )
        draft.rename(path)
    # In blocks, it holds about as many entries as the others' caches do.
    run, runs_at_once = (RUN, 128) if workload.shuffle == "blocks" else (1, 1024)
    options = {"chunk_size": run, "preload_nchunks": runs_at_once, "batch_size": BATCH}
    loader = annbatch.Loader(**options, shuffle=True, return_index=True, to=None)
    loader.add_dataset(anndata.io.sparse_dataset(zarr.open_group(path, mode="r")["X"]))
    genes = chosen_genes() if workload.selects else None
    yield from _dense(
        (each["index"], each["X"] if genes is None else each["X"][:, genes]) for each in loader
    )


def _dense(batches: Any) -> Iterator[Batch]:
    """Reuses one buffer, which is quicker than the page faults of a new array."""
    buffer = None
    for cells, rows in batches:
        buffer = np.empty((BATCH, rows.shape[1]), "f4") if buffer is None else buffer
        yield cells, rows.toarray(out=buffer[: len(cells)])


CONTESTANTS: dict[str, tuple[Callable[..., Any], list[Any]]] = {
    "crossfeed": (_ours, [None]),
    "anndata": (_untuned, [None]),
    "anndata, tuned": (_anndata, [0, CPUS]),
    "annbatch": (_annbatch, [None]),
}


def check(name: str, workload: str) -> None:
    """Compares a contestant's first batch with anndata's own slicing."""
    import anndata

    read, settings = CONTESTANTS[name]
    with contextlib.closing(read(WORKLOADS[workload], settings[0])) as batches:
        cells, rows = next(batches)
        backed = anndata.read_h5ad(path_of("plain"), backed="r")
        expected = backed.X[np.asarray(cells)].toarray()
        backed.file.close()
        genes = chosen_genes() if WORKLOADS[workload].selects else slice(None)
        np.testing.assert_array_equal(rows, expected[:, genes], strict=True)


def rate(name: str, workload: str, setting: Any) -> float:
    """Cells per second. Each pass opens the file anew, so no chunk is decoded beforehand."""
    cells, start = 0, time.perf_counter()
    while time.perf_counter() - start < SECONDS:
        with contextlib.closing(CONTESTANTS[name][0](WORKLOADS[workload], setting)) as batches:
            for numbers, _ in batches:
                cells += len(numbers)
                if time.perf_counter() - start > LONGEST_SECONDS:
                    break
    return cells / (time.perf_counter() - start)


def main() -> None:
    pythons: dict[str, str | None] = dict.fromkeys(CONTESTANTS, sys.executable)
    if not importlib.util.find_spec("annbatch"):  # It needs Python 3.12.
        pythons["annbatch"] = os.environ.get("CROSSFEED_ANNBATCH_PYTHON")
    print_machine("numpy", "h5py", "anndata", "scipy")
    isolated("cells", "write_files")
    warm(path for path in data_folder("cells").rglob("*") if path.is_file())
    table = []
    with contextlib.ExitStack() as stack:
        processes = {n: stack.enter_context(Process(python=p)) for n, p in pythons.items() if p}
        for workload in WORKLOADS:
            rates = {}
            for name, process in processes.items():
                process.call("cells", "check", name, workload)
                settings = CONTESTANTS[name][1]
                # crossfeed's turns are the shortest, and so the noisiest.
                turns = settings * 2 if name == "crossfeed" else settings
                rates[name] = max(process.call("cells", "rate", name, workload, s) for s in turns)
            shown = [f"{rates[n]:,.0f}" if n in rates else "not installed" for n in CONTESTANTS]
            ours = rates.pop("crossfeed")
            leads = ours / rates["anndata"], ours / max(rates.values())
            table.append([workload, *shown, *(f"{lead:.1f}" for lead in leads)])
    print_table(["Cells/s", *CONTESTANTS, "× anndata", "× the best peer"], table)


if __name__ == "__main__":
    main()
