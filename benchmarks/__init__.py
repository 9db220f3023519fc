"""Speed, memory and calibration, each beside its target. Run `python -m benchmarks`."""
