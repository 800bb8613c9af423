"""Say where each patch starts: on a grid, or at a place that is drawn from its salt."""

import numpy as np

from crossfeed.loaders.arrays.cutting.foreground import Foreground
from crossfeed.loaders.arrays.cutting.table import Places, SampleTable
from crossfeed.loaders.arrays.cutting.volumes import Volumes
from crossfeed.loaders.core.ordering.hashing import hashed, uniform
from crossfeed.loaders.core.ordering.order import PassKey, SampleIds
from crossfeed.loaders.core.plan import salt_of_pass

# Seeded patches depend on these. The first keeps them apart from other uses of the same salt.
_PATCHES, _CHANCE, _VOXEL = 0x7061746368, -1, -2


class Corners:
    """Adds corners to the places of samples. Each is a pure function of its number and salt."""

    def __init__(self, table: SampleTable, volumes: Volumes, foreground: Foreground | None) -> None:
        self._table, self._volumes, self._foreground = table, volumes, foreground
        self._patches = volumes.patches
        self.draws = self._patches.count is not None and self._patches.seed is None
        """Whether the patches change with the epoch."""

    def add(self, places: Places, ids: SampleIds, salts: SampleIds | None) -> Places:
        volumes, rows = self._volumes, places.segments
        if self._patches.count is None:
            corners = volumes.grid_corners(rows, self._table.patch_numbers(ids, places))
            return places._replace(corners=corners)
        fixed = salt_of_pass(PassKey(self._patches.seed or 0, 0, 0, 0))
        bits = hashed(salts if self.draws and salts is not None else fixed, _PATCHES, ids)
        slack = volumes.slack[rows]
        corners = (hashed(bits[:, None], np.arange(slack.shape[1])) & 2**63 - 1) % (slack + 1)
        if self._foreground and self._patches.foreground:
            some = np.flatnonzero(uniform(hashed(bits, _CHANCE)) < self._patches.foreground[1])
            voxels, has_any = self._foreground.draw(places.take(some), hashed(bits[some], _VOXEL))
            some = some[has_any]
            corners[some] = np.clip(voxels[has_any] - volumes.size // 2, 0, slack[some])
        return places._replace(corners=corners)
