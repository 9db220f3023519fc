"""JAX's disk cache of compiled kernels. Only the command line turns it on."""

import os
import stat
from pathlib import Path


def private_folder() -> Path | None:
    """The user's cache folder, unless it cannot be made or someone else could write to it.

    The cache holds machine code, so whoever can write to it can run programs as the user.
    """
    import platformdirs

    folder = platformdirs.user_cache_path("rfxbms", appauthor=False)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    is_shared = hasattr(os, "getuid") and (
        status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )
    return None if is_shared or not os.access(folder, os.W_OK) else folder


def keep_compiled_kernels() -> None:
    """Turn the cache on. A folder that the user has set for JAX comes first."""
    import jax

    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR") or private_folder()
    if folder:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
