"""`rfxbms power`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rfxbms
from rfxbms.cli import arguments as shared
from rfxbms.cli import reading
from rfxbms.errors import InputError

if TYPE_CHECKING:
    from rfxbms.evidence.table import Evidence
    from rfxbms.results.power import PowerResult

_PLOT_SUFFIXES = (".pdf", ".png", ".svg")


def _frequencies(text: str) -> list[float] | dict[str, float]:
    items = [item.rpartition("=") for item in shared.comma_list(text)]
    names = [name.strip() for name, _, _ in items]
    try:
        values = [float(value) for _, _, value in items]
    except ValueError:
        values = []
    if values and not any(names):
        return values
    if values and all(names) and len(set(names)) == len(names):
        return dict(zip(names, values, strict=True))
    raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 0.6,0.4 or rl=0.6,wsls=0.4")


def add_commands(commands: Any) -> None:
    """Add the command to the parser."""
    summary = "the power of a planned study, or the subjects that it needs"
    parser = commands.add_parser("power", help=summary, description=summary)
    parser.add_argument("--num-models", type=int, metavar="K", help="the models to be compared")
    question = parser.add_mutually_exclusive_group()
    question.add_argument("--num-subjects", type=int, metavar="N", help="find the power of N")
    question.add_argument(
        "--power", type=float, default=0.8, help="or find the subjects for this (default 0.8)"
    )
    parser.add_argument("--max-subjects", type=int, metavar="N", help="where that search gives up")
    parser.add_argument(
        "--false-positive-rate", type=float, default=0.05, metavar="RATE", help="(default 0.05)"
    )
    parser.add_argument(
        "--num-studies", type=int, metavar="N", help="to simulate with an effect, and without"
    )
    parser.add_argument(
        "--frequencies",
        type=_frequencies,
        metavar="LIST",
        help="the population, such as 0.6,0.4 or rl=0.6,wsls=0.4; by default any is as likely",
    )
    parser.add_argument(
        "--effect-size",
        type=float,
        metavar="LEAD",
        help="or how much higher one model's frequency is than each other's",
    )
    parser.add_argument(
        "--recovery",
        nargs="+",
        action="extend",
        metavar="[MODEL=]FILE",
        help="for each model, a table of subjects simulated from it; MODEL defaults to the "
        "file's name without its suffix",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save a PDF, PNG or SVG figure")
    parser.add_argument("--force", action="store_true", help="overwrite that file")
    reading.add_options(parser)
    shared.add_analysis(parser)
    shared.add_json(parser)
    parser.set_defaults(run=_run)


def _read_recovery(arguments: argparse.Namespace) -> dict[str, "Evidence"] | None:
    if not arguments.recovery:
        if arguments.subject or arguments.models:
            raise InputError(
                "--subject and --models name columns of the --recovery files; for the size of the "
                "study, use --num-subjects and --num-models"
            )
        return None
    tables = {}
    for item in arguments.recovery:
        name, separator, file = item.partition("=")
        if not separator or Path(item).exists():
            name, file = Path(item).stem, item
        if name in tables:
            raise InputError(f"two --recovery files are for {name!r}; name each as MODEL=FILE")
        tables[name] = rfxbms.read_evidence(reading.source([file]), **reading.keywords(arguments))
    return tables


def _run(arguments: argparse.Namespace) -> str:
    from rfxbms.io.folder import check_free

    if arguments.num_subjects is not None and arguments.max_subjects is not None:
        raise InputError("--max-subjects limits a search, so it cannot go with --num-subjects")
    if path := arguments.plot:
        if path.suffix.lower() not in _PLOT_SUFFIXES:
            raise InputError(f"{path}: a plot's name must end in {', '.join(_PLOT_SUFFIXES)}")
        check_free(path.parent, [path.name], arguments.force)
    names = ("num_models", "frequencies", "effect_size", "false_positive_rate", "num_studies")
    settings = {name: getattr(arguments, name) for name in names} | shared.analysis(arguments)
    settings["recovery"] = _read_recovery(arguments)
    if arguments.num_subjects is None:
        settings |= {"power": arguments.power, "max_subjects": arguments.max_subjects}
        result: PowerResult = rfxbms.sample_size(**settings)
    else:
        result = rfxbms.power(arguments.num_subjects, **settings)
    if path:
        _save_plot(result, path, arguments.force)
    return shared.as_json(result.to_dict()) if arguments.json else repr(result)


def _save_plot(result: "PowerResult", path: Path, force: bool) -> None:
    from rfxbms.io.folder import staged
    from rfxbms.plots.planning import all_panels

    with staged(path.parent, [path.name], force) as stage:
        all_panels(result).savefig(stage / path.name, dpi=200)
