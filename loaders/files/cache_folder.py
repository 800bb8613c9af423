"""Locate the folder in which indexes and downloads are kept."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """Return `$CROSSFEED_CACHE_DIR` or the user's cache folder, which may not exist yet."""
    chosen = os.environ.get("CROSSFEED_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("crossfeed")
