"""Steps that input pipelines keep needing, as plain functions from dataset to dataset.

Each works on any nested structure, keeps static shapes and the length where they can be known,
and gives the same result on every backend and at any thread count. A `Loader` stays a `Loader`.
"""

from crossfeed.frozen_model import apply_model
from crossfeed.loaders.steps.augmenting.augment import augment
from crossfeed.loaders.steps.caching.cache import cache
from crossfeed.loaders.steps.caching.cache_store import CacheInfo, clear_caches, list_caches
from crossfeed.loaders.steps.grouping.by_budget import batch_by_budget
from crossfeed.loaders.steps.grouping.by_length import batch_by_length
from crossfeed.loaders.steps.grouping.windows import windows
from crossfeed.loaders.steps.images import check_range, rescale, resize
from crossfeed.loaders.steps.map_fields import map_fields
from crossfeed.loaders.steps.mix import mix
from crossfeed.loaders.steps.prepare import prepare

__all__ = [
    "CacheInfo",
    "apply_model",
    "augment",
    "batch_by_budget",
    "batch_by_length",
    "cache",
    "check_range",
    "clear_caches",
    "list_caches",
    "map_fields",
    "mix",
    "prepare",
    "rescale",
    "resize",
    "windows",
]
