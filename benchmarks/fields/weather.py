"""A series in monthly netCDF files, each with its own packing and time units, and xarray."""

import calendar
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

import crossfeed as cf
from benchmarks.fields.contest import Contest, spread, written

# The mean and the spread of each variable.
VARIABLES = {"t2m": (280, 15), "u10": (0, 5), "msl": (101_000, 1000)}
CASES = {"1.5°, 6-hourly": (121, 240)}
_FRAMES, _BATCH_SIZE = 4, 16


def write(
    folder: Path, months: Iterable[int], grid: tuple[int, int], kind: str = "standard"
) -> None:
    """Writes months of 2020 in a calendar of this `kind`, as int16 with a chunk for each step."""
    for month in months:
        rng, first = np.random.default_rng(month), f"2020-{month:02}-01"
        times = xr.date_range(first, periods=4 * 31, freq="6h", calendar=kind, use_cftime=True)
        times = times[times.month == month]
        axes = {"lat": np.linspace(90, -90, grid[0]), "lon": np.arange(grid[1]) * 360 / grid[1]}
        data = xr.Dataset(coords={"time": times, **axes})
        units = f"{('hours', 'days', 'minutes')[month % 3]} since {first}"
        encoding: dict[str, Any] = {"time": {"units": units, "dtype": "float64"}}
        for name, (mean, deviation) in VARIABLES.items():
            smooth = rng.normal(size=(len(times), *grid)).cumsum(1).cumsum(2)
            values = mean + deviation * smooth / smooth.std()
            values[rng.random(values.shape) < 0.001] = np.nan
            low, high = np.nanmin(values), np.nanmax(values)
            data[name] = ("time", "lat", "lon"), values
            encoding[name] = {
                "scale_factor": (high - low) / 65_000,
                "add_offset": (high + low) / 2,
                "dtype": "int16",
                "_FillValue": -32767,
                "chunksizes": (1, *grid),
                "zlib": True,
                "complevel": 1,
                "shuffle": True,
            }
        path = folder / f"2020_{calendar.month_abbr[month].lower()}.nc"
        data.to_netcdf(path, engine="netcdf4", encoding=encoding, unlimited_dims=["time"])


class Joined:
    """Windows of `open_mfdataset`. Each worker opens the files for itself."""

    def __init__(self, folder: Path, length: int) -> None:
        self.paths, self.length = sorted(folder.glob("*.nc")), length

    def __len__(self) -> int:
        return self.length

    @functools.cached_property
    def series(self) -> xr.Dataset:
        return xr.open_mfdataset(self.paths, chunks={"time": _FRAMES}, engine="netcdf4")

    def __getitem__(self, start: int) -> dict[str, Any]:
        window = self.series.isel(time=slice(start, start + _FRAMES)).load(scheduler="synchronous")
        return {name: window[name].values.astype(np.float32) for name in VARIABLES}


class ByFile(Joined):
    """Avoids dask: it slices each month's lazy variables, and joins windows that cross two."""

    @functools.cached_property
    def months(self) -> tuple[list[xr.Dataset], Any]:
        months = [xr.open_dataset(path, engine="netcdf4", cache=False) for path in self.paths]
        months.sort(key=lambda month: month.time.values[0])
        return months, np.cumsum([0, *(month.sizes["time"] for month in months)])

    def __getitem__(self, start: int) -> dict[str, Any]:
        months, firsts = self.months
        first, last = np.searchsorted(firsts, [start, start + _FRAMES - 1], "right") - 1
        parts = [
            (months[n].variables, slice(max(start - firsts[n], 0), start + _FRAMES - firsts[n]))
            for n in range(first, last + 1)
        ]
        return {
            name: np.concatenate([month[name][some].values for month, some in parts], dtype="f4")
            for name in VARIABLES
        }


def contest(case: str) -> Contest:
    folder = written(f"weather-{CASES[case][0]}", lambda to: write(to, range(1, 7), CASES[case]))
    key = {name: name for name in VARIABLES}
    source = cf.open_hdf5(folder, key, join="time", frames=_FRAMES, shift=1, dtype="float32")
    netCDF4.set_chunk_cache(2**26, 1009)  # For each variable of each file: all of its chunks fit.
    peers = {
        "xarray, `open_mfdataset`": Joined(folder, len(source)),
        "xarray, a dataset for each file": ByFile(folder, len(source)),
    }

    def pairs(peer: Any) -> Any:
        across_two_files = 4 * 31 - 2
        return ((source[number], peer[number]) for number in [*spread(source), across_two_files])

    return Contest(source, peers, _BATCH_SIZE, pairs)
