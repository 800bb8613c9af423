"""Tell what kind of source `load_images` was given, and open it."""

from pathlib import Path

from crossfeed.loaders.files.cache_folder import cache_folder
from crossfeed.loaders.images import archives, folders, presets, tfds_builders
from crossfeed.loaders.images.collection import Collection
from crossfeed.loaders.images.tfds_builders import Location
from crossfeed.loaders.images.tfds_images import open_tfds
from crossfeed.loaders.limits import Limits


def open_source(
    source: Location, data_dir: Location | None, download: bool, limits: Limits
) -> tuple[str, Collection, presets.Preset | None]:
    """Return a source's name, images and preset. A user's own folder never has a preset."""
    folder, name = tfds_builders.local_folder(source), str(source)
    if folder is None and name in presets.ARCHIVES:
        archive = presets.ARCHIVES[name]
        home = Path(data_dir or cache_folder() / "archives-v1")
        folder = archives.unpacked(archive, home.expanduser().absolute(), download)
        return name, folders.open_folder(folder, limits, upright=False), presets.PRESETS[name]
    if folder is None:
        bare, colon, version = name.partition(":")
        name = presets.TFDS_NAMES.get(bare, bare) + colon + version
        builder = tfds_builders.builder_named(name, data_dir, download)
    elif not folders.has_train_folder(folder) and (prepared := tfds_builders.prepared_in(folder)):
        builder = tfds_builders.builder_in(prepared)
    else:
        return folder.name, folders.open_folder(folder, limits, upright=True), None
    name = builder.info.full_name.rpartition("/")[0]
    return name, open_tfds(builder, limits), presets.PRESETS.get(name)
