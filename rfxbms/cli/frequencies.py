"""`rfxbms frequencies`."""

import argparse
from typing import Any

import rfxbms
from rfxbms.cli import arguments as shared


def add_commands(commands: Any) -> None:
    """Add the command to the parser."""
    summary = "expected, likeliest and exceedance frequencies of a Dirichlet distribution"
    parser = commands.add_parser("frequencies", help=summary, description=summary)
    parser.add_argument("alpha", type=float, nargs="+", metavar="ALPHA", help="one for each model")
    shared.add_json(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> str:
    import numpy as np

    from rfxbms.evidence.table import numbered_models
    from rfxbms.results import text, wording
    from rfxbms.results.base import Report

    alpha = np.array(arguments.alpha)
    functions = {
        "EF": rfxbms.expected_frequency,
        "LF": rfxbms.likeliest_frequency,
        "EP": rfxbms.exceedance_probability,
    }
    values = {head: function(alpha) for head, function in functions.items()}
    if arguments.json:
        fields = {functions[head].__name__: column for head, column in values.items()}
        return shared.as_json(text.plain({"alpha": alpha, **fields}))
    columns = {"model": list(numbered_models(len(alpha))), "alpha": [f"{a:.10g}" for a in alpha]}
    columns |= {head: [text.probability(x, 6) for x in column] for head, column in values.items()}
    no_mode = wording.no_mode(alpha) if np.isnan(values["LF"]).any() else ""
    return Report([], columns, [wording.LEGEND, no_mode]).as_text()
