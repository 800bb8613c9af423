"""Robot episodes, as robomimic stores them and as its `SequenceDataset` cuts them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import crossfeed as cf
from benchmarks.fields.contest import Contest, spread, written

ARM = {"robot0_eef_pos": (3,), "robot0_eef_quat": (4,), "robot0_gripper_qpos": (2,)}
STATES = {**ARM, "object": (14,)}
CAMERAS = {**ARM, "agentview_image": (84, 84, 3), "robot0_eye_in_hand_image": (84, 84, 3)}

# The observations, the episodes, their mean length, frame_stack, seq_length and the batch size.
CASES = {"States": (STATES, 200, 116, 2, 16, 256), "Two cameras": (CAMERAS, 60, 48, 1, 10, 16)}


def write(path: Path, lengths: Sequence[int], observations: dict[str, Any]) -> None:
    """Writes one episode of each length. Every tenth is held out by the filter keys."""
    rng, names = np.random.default_rng(0), [f"demo_{n}" for n in range(len(lengths))]
    with h5py.File(path, "w") as file:
        for name, length in zip(names, lengths, strict=True):
            episode = file.create_group(f"data/{name}")
            episode.attrs["num_samples"] = length
            episode["actions"] = rng.uniform(-1, 1, (length, 7))
            for sensor, shape in observations.items():
                size, is_image = (length, *shape), sensor.endswith("image")
                values = rng.integers(0, 256, size, np.uint8) if is_image else rng.normal(size=size)
                episode[f"obs/{sensor}"] = values
        file["mask/valid"] = np.array(sorted(names[::10]), "S")
        file["mask/train"] = np.array(sorted(set(names) - set(names[::10])), "S")


def key(names: Sequence[str], frame_stack: int, seq_length: int) -> dict[str, Any]:
    window = {"frames": frame_stack - 1 + seq_length, "offset": 1 - frame_stack}
    observations = {name: cf.Field(f"data/*/obs/{name}", **window) for name in names}
    return {"obs": observations, "actions": cf.Field("data/*/actions", dtype="float32", **window)}


def theirs(path: Path, names: Sequence[str], *window: int, **options: Any) -> Any:
    """`window` is `frame_stack` and `seq_length`."""
    from robomimic.utils.dataset import SequenceDataset
    from robomimic.utils.obs_utils import initialize_obs_utils_with_obs_specs

    images = [name for name in names if name.endswith("image")]
    kinds = {"rgb": images, "low_dim": [name for name in names if name not in images]}
    initialize_obs_utils_with_obs_specs({"obs": kinds})
    return SequenceDataset(str(path), names, ["actions"], *window, load_next_obs=False, **options)


def with_float32_actions(sample: dict[str, Any]) -> dict[str, Any]:
    """robomimic gives float32 actions from its cache, and the stored float64 from the file."""
    return {**sample, "actions": sample["actions"].astype(np.float32)}


def contest(case: str) -> Contest:
    observations, count, length, *window, batch_size = CASES[case]
    lengths = np.random.default_rng(0).normal(length, length / 8, count).astype(int).tolist()
    folder = written(f"episodes-{count}", lambda to: write(to / "a.hdf5", lengths, observations))
    path, names = folder / "a.hdf5", list(observations)
    source = cf.open_hdf5(path, key(names, *window), groups="mask/train", edges="repeat")
    # With cameras, "low_dim" holds the small arrays in memory and reads the images from the file.
    modes = "low_dim" if observations is CAMERAS else None, "all"
    peers = {
        f"robomimic, `hdf5_cache_mode={mode!r}`": theirs(
            path, names, *window, filter_by_attribute="train", hdf5_cache_mode=mode
        )
        for mode in modes
    }

    def pairs(peer: Any) -> Any:
        return ((source[number], with_float32_actions(peer[number])) for number in spread(source))

    return Contest(source, peers, batch_size, pairs)
