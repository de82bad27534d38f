"""Where macs-deploy keeps what belongs to a user and a machine, and not to a project."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.environ.get("MACS_CACHE") or user_cache_path("macs-deploy"))
