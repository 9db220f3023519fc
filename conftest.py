"""Settings for the tests and for the examples in docstrings."""

import os
from pathlib import Path

from hypothesis import HealthCheck, settings

# Compiling takes most of the time. Each worker keeps its own cache, since writes are not atomic.
_worker = os.environ.get("PYTEST_XDIST_WORKER", "gw0")
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parent / ".jax_cache" / _worker)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["MPLBACKEND"] = "Agg"

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
