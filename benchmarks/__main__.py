"""Run the benchmarks that are named, or all of them, and print a Markdown table."""

import argparse
import os
import platform
import sys

import jax

from benchmarks import (
    accelerator,
    calibration,
    maps,
    planning,
    reading,
    samplers,
    scale,
    speed,
    startup,
    tour,
)

BENCHMARKS = {
    function.__name__: function
    for function in (
        speed.exceedance,
        speed.batches,
        speed.single,
        startup.command_line,
        reading.files,
        scale.million,
        scale.large_tables,
        samplers.cross_check,
        samplers.against_plain_nuts,
        maps.whole_brain,
        maps.sampled_maps,
        maps.larger_maps,
        calibration.coverage,
        calibration.simulation_based,
        accelerator.devices,
        planning.power,
        planning.sample_size,
        planning.power_coverage,
        planning.recovery,
        tour.functions,
        tour.commands,
    )
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    print(
        f"{os.cpu_count()} cores ({platform.machine()}), {jax.devices()[0].device_kind}, "
        f"Python {platform.python_version()}, JAX {jax.__version__}\n"
    )
    print("| Work | Measured | Target | |\n|---|---|---|---|")
    verdicts = []
    for name in names:
        for row in BENCHMARKS[name]():
            print(row, flush=True)
            verdicts.append(row.is_met)
    return int(False in verdicts)


if __name__ == "__main__":
    sys.exit(main())
