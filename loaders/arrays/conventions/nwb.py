"""The conventions of Neurodata Without Borders, whose series store counts and their gains."""

import numpy as np

from crossfeed.loaders.arrays.conventions import nodes
from crossfeed.loaders.arrays.conventions.convention import Convention
from crossfeed.loaders.arrays.conventions.nodes import Node

NAME = "NWB"
_METADATA = ("general", "specifications", "file_create_date")


def describe(root: Node, parts: list[str], array: Node) -> Convention | None:
    is_series = parts[-1] == "data" and "conversion" in array.attrs
    if not (is_series or parts[0] in _METADATA) or "nwb_version" not in root.attrs:
        return None
    if not is_series:
        return Convention(name=NAME, sample_axis=None)
    units = nodes.text(array, "unit")
    gain, offset = (nodes.numbers(array, name)[:1] for name in ("conversion", "offset"))
    scale = np.array([gain.prod()], np.float64)
    if (channels := nodes.group_at(root, [*parts[:-1], "channel_conversion"])) is not None:
        scale = scale * nodes.values(channels).ravel()
        if len(scale) != (*array.shape, 1, 1)[1]:
            refusal = f"has {len(scale)} channel gains, which do not fit its shape. Correct them"
            return Convention(name=NAME, refusal=refusal)
    # A gain of NaN says that it is not known.
    is_plain = ((scale == 1).all() and not offset.any()) or np.isnan(scale).all()
    if is_plain or array.dtype.kind not in "iuf":
        return Convention(name=NAME, units=units)
    return Convention(
        name=NAME,
        dtype=np.result_type(np.float32, array.dtype, gain.dtype).name,
        scale=tuple(scale.tolist()),
        offset=float(offset.sum()),
        units=units,
    )
