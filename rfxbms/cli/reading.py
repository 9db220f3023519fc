"""The options of `read_evidence`, which every command that reads tables takes."""

import argparse
from typing import Any

from rfxbms.cli.arguments import comma_list
from rfxbms.options import METRIC_CHOICES


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of `read_evidence`."""
    group = parser.add_argument_group("reading")
    group.add_argument("--metric", help=f"what the values are: {METRIC_CHOICES}")
    group.add_argument("--subject", metavar="COLUMN", help="the column of subject IDs")
    group.add_argument("--models", type=comma_list, metavar="A,B", help="the models to compare")
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark")
    group.add_argument("--encoding", help="of a text file that is not UTF-8")


def keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `read_evidence`."""
    names = ("metric", "subject", "models", "decimal", "encoding")
    return {name: getattr(arguments, name) for name in names}


def source(files: list[str]) -> Any:
    """The source of `read_evidence`."""
    return files[0] if len(files) == 1 else files
