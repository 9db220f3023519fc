"""The entry point. Commands import what they need when they run, so `--help` loads no JAX."""

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Sequence

from rfxbms import __version__
from rfxbms.cli import average, between, fit, frequencies, maps, power
from rfxbms.cli.cache import keep_compiled_kernels
from rfxbms.errors import ConvergenceWarning, InputError

_BAD_INPUT = 2
_INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    """The parser of every command."""
    parser = argparse.ArgumentParser(
        prog="rfxbms", description="Group-level Bayesian model selection from log evidences."
    )
    parser.add_argument("--version", action="version", version=f"rfxbms {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (fit, frequencies, between, average, power, maps):
        module.add_commands(commands)
    return parser


def run(arguments: argparse.Namespace) -> int:
    """Run a parsed command, print what it returns, and give the exit status."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            output = arguments.run(arguments)
    except InputError as error:
        print(f"rfxbms: {error}", file=sys.stderr)
        return _BAD_INPUT
    print(output, flush=True)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"rfxbms: warning: {message}", file=sys.stderr)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line as a process of its own."""
    arguments = build_parser().parse_args(argv)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Importing and tracing make many objects and little garbage; collecting it costs a tenth of a
    # short run.
    gc.set_threshold(100_000)
    try:
        keep_compiled_kernels()
        return run(arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would report that again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
