"""A table that comes in pieces: one source for each model, or for each subject and model."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rfxbms.errors import InputError, listing, quoted
from rfxbms.evidence import long
from rfxbms.evidence.coded import Coded
from rfxbms.evidence.columns import Column, has_header
from rfxbms.evidence.table import Evidence, counted, labels
from rfxbms.evidence.wide import from_wide
from rfxbms.io import fits
from rfxbms.io.faults import naming
from rfxbms.io.metrics import settle_metric
from rfxbms.io.patterns import Fields, describe_fields, expand, is_pattern
from rfxbms.io.request import Request
from rfxbms.io.sheet import describe_rest, matches
from rfxbms.io.sources import is_path, load


class Piece(NamedTuple):
    """A source, and what is known of it: its model, and perhaps its subject, run or condition."""

    fields: Fields
    source: Any

    def __str__(self) -> str:
        return str(self.source) if is_path(self.source) else describe_fields(self.fields)


def is_in_pieces(source: object) -> bool:
    """Whether the source is a pattern, a list of files or a mapping of models."""
    is_list = isinstance(source, list | tuple) and any(map(is_path, source))
    return is_list or isinstance(source, Mapping) or fits.is_fit(source) or is_pattern(source)


def _model_names(paths: Sequence[Path]) -> list[str]:
    """The files' names, or where these repeat, the parts of their paths that differ."""
    stems = [path.stem for path in paths]
    if len(set(stems)) == len(stems):
        return stems
    parts = [Path(os.path.abspath(path)).with_suffix("").parts[::-1] for path in paths]  # noqa: PTH100
    if len(set(parts)) < len(parts):
        raise InputError(f"two of the files would give one model name: {quoted(paths)}")
    differs = [len(set(level)) > 1 for level in itertools.zip_longest(*parts)]
    return ["/".join([*itertools.compress(each, differs)][::-1]) for each in parts]


def _expanded(fields: Fields, source: Any) -> list[Piece]:
    if not is_pattern(source):
        return [Piece(fields, source)]
    return [Piece(found | fields, path) for found, path in expand(os.fspath(source))]


def _mapped_pieces(source: Mapping[Any, Any]) -> Iterator[Piece]:
    for model, content in zip(labels(source), source.values(), strict=True):
        if isinstance(content, Mapping) and not fits.is_fit(content):
            if not content:
                raise InputError(f"model {model!r} has no subjects")
            for subject, each in zip(labels(content), content.values(), strict=True):
                yield from _expanded({"subject": subject, "model": model}, each)
        else:
            yield from _expanded({"model": model}, content)


def _pieces(source: Any) -> list[Piece]:
    if fits.is_fit(source):
        raise InputError("give each model its own fit, as {model: fit} or {model: {subject: fit}}")
    if isinstance(source, Mapping):
        if not source:
            raise InputError("there are no models")
        return list(_mapped_pieces(source))
    paths = [source] if is_path(source) else source
    if not all(map(is_path, paths)):
        raise InputError("a list must hold only files; name other sources as {model: source}")
    pieces = [piece for path in paths for piece in _expanded({}, path)]
    unnamed = [piece for piece in pieces if "model" not in piece.fields]
    if any(piece.fields for piece in unnamed):
        raise InputError("the pattern needs {model}, where the path has the model's name")
    for piece, name in zip(unnamed, _model_names([Path(p.source) for p in unnamed]), strict=True):
        piece.fields["model"] = name
    return pieces


def _chosen(pieces: list[Piece], request: Request) -> tuple[list[Piece], Request, list[str]]:
    """The pieces that were asked for, the request that is left for each, and what is left out."""
    where = {k: v for k, v in request.where.items() if all(k in p.fields for p in pieces)}
    total = len(pieces)
    for name, wanted in where.items():
        found = Coded.of([piece.fields[name] for piece in pieces])
        pieces = list(itertools.compress(pieces, matches(f"{{{name}}}", found, wanted)))
    left_out = [*describe_rest(total - len(pieces), "file", where)]
    if request.models is not None:
        names = Coded.of([piece.fields["model"] for piece in pieces])
        is_wanted, unwanted = long.is_chosen(names, request.models)
        left_out += unwanted
        pieces = list(itertools.compress(pieces, is_wanted))
    rest = {name: wanted for name, wanted in request.where.items() if name not in where}
    return pieces, dataclasses.replace(request, where=rest), left_out


def _read_piece(piece: Piece, request: Request) -> Evidence:
    """A table of one column."""
    subject = piece.fields.get("subject")
    sheet = load(piece.source, request, num_axes=int(subject is None))
    metric = settle_metric(request.metric, sheet.metric)
    frame, value = sheet.frame, request.value
    if value is None and (named := long.named_value_column(sheet.columns(), metric)):
        value = named.name
    is_row = len(frame) == 1 and not has_header(frame) and value is None
    table = from_wide(
        frame.T if is_row else frame,
        is_file=sheet.is_file,
        subject=request.subject,
        models=None if value is None else [value],
        sum_runs=request.sum_runs,
        numbers=sheet.numbers,
    )
    if len(table.models) > 1:
        raise InputError(
            f"a model's own file must have one column of values, but there are "
            f"{quoted(table.models)}; choose one with value= (--value)"
        )
    size = len(table.values)
    if size == 0 or (subject is not None and size > 1 and not request.sum_runs):
        advice = "; to add them up, use sum_runs=True (--sum-runs)" if size else ""
        raise InputError(f"there are {size} values for {describe_fields(piece.fields)}{advice}")
    return dataclasses.replace(
        table,
        subjects=table.subjects if subject is None else (subject,) * size,
        has_subject_labels=table.has_subject_labels or subject is not None,
        metric=metric,
        left_out=sheet.left_out + table.left_out,
    )


def _from_scores(scores: list[fits.Score], request: Request) -> Evidence:
    values = np.array([[each.elpd] for each in scores])
    subjects = tuple(each.subject for each in scores)
    return Evidence(values, subjects, metric=settle_metric(request.metric, "elpd"))


def _check_matchable(pieces: list[Piece], tables: list[Evidence]) -> None:
    """Subjects are matched by label, or if none has one, by position."""
    first = tables[0]
    for piece, table in zip(pieces, tables, strict=True):
        if table.has_subject_labels != first.has_subject_labels:
            has, lacks = (piece, pieces[0]) if table.has_subject_labels else (pieces[0], piece)
            raise InputError(
                f"{has} labels its subjects but {lacks} does not, so they cannot be matched"
            )
        if not table.has_subject_labels and len(table.values) != len(first.values):
            raise InputError(
                f"{pieces[0]} has {counted(len(first.values), 'subject')} but {piece} has "
                f"{len(table.values)}, and there are no IDs to match them by"
            )


def _joined(pieces: list[Piece], tables: list[Evidence], sum_runs: bool) -> Evidence:
    _check_matchable(pieces, tables)
    has_labels = tables[0].has_subject_labels
    sizes = [len(table.values) for table in tables]
    subjects = [
        label if has_labels else str(row + 1)
        for table in tables
        for row, label in enumerate(table.subjects)
    ]
    known = pd.DataFrame([piece.fields for piece in pieces])
    if not set(known) - {"subject", "model"}:
        known["file"] = [str(piece) for piece in pieces]
    known = known.iloc[np.repeat(np.arange(len(pieces)), sizes)]
    table = long.pivot(
        Coded.of(subjects),
        Coded.of(known["model"].to_numpy(object)),
        np.concatenate([table.values[:, 0] for table in tables]),
        [Column(name, known[name]) for name in known.columns],
        sum_runs,
    )
    return dataclasses.replace(table, metric=tables[0].metric, has_subject_labels=has_labels)


def describe_source(source: Any) -> str:
    """The files, for messages."""
    items = source.values() if isinstance(source, Mapping) else source
    return listing([path for path in ([source] if is_path(source) else items) if is_path(path)])


def read_pieces(source: Any, request: Request) -> Evidence:
    """Join the pieces into one table, whose values are still in their own metric."""
    pieces, request, left_out = _chosen(_pieces(source), request)
    tables, scores = [], []
    for piece in pieces:
        with naming(piece):
            if fits.is_fit(piece.source):
                fields = piece.fields
                own = fits.score(piece.source, fields["model"], fields.get("subject"), request)
                tables.append(_from_scores(own, request))
                scores += own
            else:
                tables.append(_read_piece(piece, request))
    fits.check_scores(scores)
    table = _joined(pieces, tables, request.sum_runs)
    left_out += [note for each in tables for note in each.left_out]
    table = dataclasses.replace(table, left_out=tuple(dict.fromkeys(left_out)))
    return table if request.models is None else long.choose_models(table, request.models)
