"""Settings for the tests and for the examples in docstrings."""

import os
from importlib.metadata import version
from pathlib import Path

from hypothesis import HealthCheck, settings

# Compiling takes most of the time, so the workers share a cache. With a size limit, JAX locks it.
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parent / ".jax_cache")
os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(2**30)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
# This JAX also has an older code generator, which compiles in half the time.
if version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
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
