"""Where downloaded data and weights are kept."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("JAXATTACK_CACHE") or platformdirs.user_cache_path("jax-solvers"))
