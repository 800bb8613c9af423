"""Trajectories, as the Well stores them and as its `WellDataset` cuts them."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

import crossfeed as cf
from benchmarks.fields.contest import Contest, spread, written

FIELDS = "t0_fields/density", "t0_fields/pressure", "t1_fields/velocity"
CASES = {"128 × 384": (128, 384)}
_FILES, _TRAJECTORIES, _STEPS, _INPUTS, _OUTPUTS, _BATCH_SIZE = 3, 3, 101, 4, 1, 8


def write(path: Path, shape: tuple[int, ...], seed: int, constant_field: bool = False) -> None:
    """Writes `FIELDS` of shape (trajectories, steps, x, y), and a scalar for each trajectory."""
    rng, (trajectories, steps, *grid) = np.random.default_rng(seed), shape
    with h5py.File(path, "w") as file:

        def add(name: str, values: Any, by_trajectory: bool, by_time: bool) -> None:
            dataset = file.create_dataset(name, data=values, dtype="float32")
            dataset.attrs.update(sample_varying=by_trajectory, time_varying=by_time)
            if "_fields/" in name:
                dataset.attrs["dim_varying"] = [True, True]

        add("dimensions/time", np.arange(steps) / 4, False, True)
        for axis, size in zip("xy", grid, strict=True):
            add(f"dimensions/{axis}", np.linspace(0, 1, size), False, False)
            edge = file.create_group(f"boundary_conditions/{axis}_periodic")
            edge.attrs.update(associated_dims=[axis], associated_fields=[], bc_type="periodic")
            edge.attrs.update(sample_varying=False, time_varying=False)
            edge["mask"] = np.isin(np.arange(size), [0, size - 1])
        for name in FIELDS:
            add(name, rng.random(shape + (2,) * name.startswith("t1"), np.float32), True, True)
        if constant_field:
            add("t0_fields/depth", rng.random((trajectories, *grid)), True, False)
        add("scalars/nu", rng.random(trajectories), True, False)
        add("scalars/tcool", rng.random(), False, False)
        for group in map(file.require_group, ("scalars", "t0_fields", "t1_fields", "t2_fields")):
            group.attrs["field_names"] = list(group)
        file["dimensions"].attrs["spatial_dims"] = ["x", "y"]
        file.attrs.update(dataset_name="layers", grid_type="cartesian", n_spatial_dims=2)
        file.attrs.update(n_trajectories=trajectories, simulation_parameters=["nu", "tcool"])


def key(inputs: int, outputs: int, stride: int = 1) -> dict[str, Any]:
    def steps(frames: int, offset: int) -> tuple[cf.Field, ...]:
        window = {"frames": frames, "offset": offset * stride, "stride": stride}
        return tuple(cf.Field(name, axis=1, iterate=[0], **window) for name in FIELDS)

    scalars = cf.Field("scalars/nu", axis=None, iterate=[0]), cf.Field("scalars/tcool", axis=None)
    fields = {"input_fields": steps(inputs, 0), "output_fields": steps(outputs, inputs)}
    return {**fields, "constant_scalars": scalars}


def as_channels(values: dict[str, Any], stack: Any = np.stack) -> dict[str, Any]:
    """Joins the fields of a sample or a batch on a last axis, as `WellDataset` does."""
    joined = {"constant_scalars": stack(values["constant_scalars"], -1)}
    for name in ("input_fields", "output_fields"):
        density, pressure, velocity = values[name]
        joined[name] = stack([density, pressure, velocity[..., 0], velocity[..., 1]], -1)
    return values | joined


def theirs(folder: Path, inputs: int, outputs: int, stride: int = 1) -> Any:
    from the_well.data import WellDataset

    steps = {"n_steps_input": inputs, "n_steps_output": outputs}
    strides = {"min_dt_stride": stride, "max_dt_stride": stride}
    # Its grids and boundaries are left out, as we deliver none.
    return WellDataset(
        str(folder), **steps, **strides, return_grid=False, boundary_return_type=None
    )


def contest(case: str) -> Contest:
    def write_all(folder: Path) -> None:
        for number in range(_FILES):
            write(folder / f"{number}.hdf5", (_TRAJECTORIES, _STEPS, *CASES[case]), number)

    folder = written(f"simulations-{CASES[case][0]}", write_all)
    source = cf.open_hdf5(folder, key(_INPUTS, _OUTPUTS), shift=1)
    # The Well numbers a file's windows by trajectory first, and crossfeed by time.
    numbers = np.arange(len(source)).reshape(_FILES, -1, _TRAJECTORIES).swapaxes(1, 2).ravel()

    def pairs(peer: Any) -> Any:
        for number in spread(source):
            our, their = as_channels(source[numbers[number]]), peer[number]
            yield our, {name: their[name] for name in our}

    peers = {"`WellDataset`": theirs(folder, _INPUTS, _OUTPUTS)}
    return Contest(source, peers, _BATCH_SIZE, pairs, lambda x: as_channels(x, torch.stack))
