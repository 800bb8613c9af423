"""Where indexes and downloads are kept."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """`$CROSSFEED_CACHE_DIR`, or the user's cache folder. It may not exist or be writable."""
    chosen = os.environ.get("CROSSFEED_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("crossfeed")
