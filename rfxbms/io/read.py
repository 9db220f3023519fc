"""`read_evidence`: from a file to a labelled table of log evidences."""

import dataclasses
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from rfxbms.errors import InputError
from rfxbms.evidence.checks import check_shape
from rfxbms.evidence.table import Evidence
from rfxbms.evidence.wide import from_frame
from rfxbms.io.metrics import check_metric, to_log_evidence
from rfxbms.io.text import read_text


def read_evidence(
    source: str | PathLike[str],
    *,
    metric: str | None = None,
    subject: str | None = None,
    models: Sequence[str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Evidence:
    """Read a table with a row for each subject and a column for each model."""
    metric = check_metric(metric)
    try:
        sheet = read_text(Path(source), encoding, decimal)
        table = from_frame(
            sheet.frame, is_file=True, subject=subject, models=models, numbers=sheet.numbers
        )
        check_shape(table)
        table = to_log_evidence(table, metric)
    except (InputError, OSError) as error:
        raise InputError(f"{source}: {getattr(error, 'strerror', None) or error}") from error
    return dataclasses.replace(table, source=str(source), left_out=sheet.left_out + table.left_out)
