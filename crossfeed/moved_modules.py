"""Lets pickles from release 0.1 load, although the modules that they name have moved."""

import importlib
import importlib.abc
import importlib.util
from importlib.machinery import ModuleSpec
from types import ModuleType

_NEW_NAMES = {
    f"crossfeed.{old}": f"crossfeed.{new}"
    for old, new in {
        "adapters.containers": "loaders.core.containers",
        "adapters.service": "adapters.integrations.service",
        "adapters.stats": "adapters.iteration.stats",
        "images": "image_sets.load",
        "images_preprocessing": "image_sets.preprocessing",
        "loaders.hdf5.fields": "loaders.arrays.fields",
        "loaders.order": "loaders.core.ordering.order",
        "loaders.steps.cache_store": "loaders.steps.caching.cache_store",
        "loaders.tfrecord.features": "loaders.tfrecord.parsing.features",
        "zca_arrays": "zca.arrays",
        "zca_blocks": "zca.blocks",
        "zca_file": "zca.zca_file",
    }.items()
}


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that answers an old module's name with the classes of the new module."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in _NEW_NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        members = vars(importlib.import_module(_NEW_NAMES[module.__name__]))
        vars(module).update(item for item in members.items() if isinstance(item[1], type))
