"""Whole processes: the command line beside a groupBMC script."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import Row, duration, seconds, simulate

PEER_SCRIPT = """
import sys
import numpy as np
from groupBMC.groupBMC import GroupBMC
table = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1)
print(GroupBMC(table.T).get_result().protected_exceedance_probability)
"""


def process_time(arguments, caches):
    """The median over one run for each folder of compiled kernels."""

    def run(cache):
        environment = {**os.environ, "JAX_COMPILATION_CACHE_DIR": str(cache)}
        command = [sys.executable, *map(str, arguments)]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)

    return float(np.median([seconds(lambda cache=cache: run(cache)) for cache in caches]))


def command_line():
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder) / "table.csv"
        np.savetxt(table, simulate((30, 3), 2.0), delimiter=",", header="a,b,c", comments="")
        caches = [Path(folder) / str(number) for number in range(5)]
        theirs = process_time(["-c", PEER_SCRIPT, table], caches)
        for state, target in (("empty", 6), ("filled", 2.5)):
            ours = process_time(["-m", "rfxbms", "fit", table, "--metric", "log-evidence"], caches)
            yield Row(
                f"`rfxbms fit`, 30 × 3, whole process, cache {state}",
                f"{duration(ours)}; groupBMC script {duration(theirs)}: "
                f"**{ours / theirs:.1f}×** its time",
                f"≤ {target}×",
                ours <= target * theirs,
            )
