"""`rfxbms fit` and `rfxbms demo`."""

import argparse
from importlib import resources
from typing import TYPE_CHECKING, Any

import rfxbms
from rfxbms.cli import arguments as shared
from rfxbms.cli import reading
from rfxbms.errors import InputError

if TYPE_CHECKING:
    from rfxbms.evidence.table import Evidence


def add_commands(commands: Any) -> None:
    """Add the two commands to the parser."""
    summary = "compare models from a table of log evidences"
    fit = commands.add_parser("fit", help=summary, description=summary)
    fit.add_argument("files", nargs="+", metavar="FILE", help="a table, or one file for each model")
    reading.add_options(fit)
    fit.set_defaults(run=_run_fit)

    summary = "run fit on a simulated study"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.set_defaults(run=_run_demo)
    for parser in (fit, demo):
        shared.add_analysis(parser)
        shared.add_json(parser)


def _run_fit(arguments: argparse.Namespace) -> str:
    return _analyse(
        rfxbms.read_evidence(reading.source(arguments.files), **reading.keywords(arguments)),
        arguments,
    )


def _run_demo(arguments: argparse.Namespace) -> str:
    with resources.as_file(resources.files("rfxbms") / "data" / "demo.csv") as path:
        return _analyse(rfxbms.read_evidence(path, metric="log-evidence"), arguments)


def _analyse(evidence: "Evidence", arguments: argparse.Namespace) -> str:
    from rfxbms.results import text

    settings = shared.analysis(arguments)
    result = rfxbms.random_effects(evidence, **settings)
    try:
        fixed = rfxbms.fixed_effects(evidence, missing=arguments.missing)
        verdict = fixed.verdict()
    except InputError as error:
        # The table has passed every check but one, which random effects do not need.
        fixed, verdict = None, f"No fixed-effects result. {error}"
    if arguments.json:
        fields = {"random_effects": result.to_dict(), "fixed_effects": fixed and fixed.to_dict()}
        return shared.as_json(fields)

    heading, columns, notes = report = result.report()
    heading[0] += f", read as {evidence.metric}"
    if result.method != "vb":
        usual = rfxbms.random_effects(
            evidence, prior=arguments.prior, missing=arguments.missing, method="vb"
        )
        columns["VB EP"] = [text.probability(value) for value in usual.exceedance_probability]
        notes.insert(1, "VB EP: the variational approximation of EP, which SPM and VBA report.")
    return text.blocks(report.as_text(), text.paragraph(verdict))
