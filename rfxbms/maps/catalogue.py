"""Which image belongs to which subject and model. No image is opened here."""

import collections
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rfxbms.errors import InputError, quoted
from rfxbms.evidence.table import labels, numbered_models, numbered_subjects
from rfxbms.io import patterns
from rfxbms.io.faults import naming

_IMAGE_SUFFIX = re.compile(r"(\.(func|shape))?\.(nii|img|hdr|gii)(\.gz)?$", re.IGNORECASE)


class Entry(NamedTuple):
    """One image. Without a subject, it holds a volume for each."""

    subject: str | None
    model: str
    source: Any  # a path or a nibabel image
    run: str = ""

    def __str__(self) -> str:
        subject = "" if self.subject is None else f"subject {self.subject!r}, "
        return f"{describe_source(self.source)} ({subject}model {self.model!r})"


class Catalogue(NamedTuple):
    """The images of a study. It has no subjects yet if each image holds them all."""

    entries: list[Entry]
    subjects: tuple[str, ...]
    models: tuple[str, ...]

    def faults(self, sum_runs: bool) -> Iterator[str]:
        """Every subject whose images do not make one row of a table."""
        runs: dict[Any, dict[str, list[str]]] = collections.defaultdict(dict)
        for entry in self.entries:
            runs[entry.subject].setdefault(entry.model, []).append(entry.run)
        for subject in self.subjects or (None,):
            who, found = f"subject {subject!r}" if self.subjects else "the study", runs[subject]
            if absent := [model for model in self.models if model not in found]:
                yield f"{who} has no image for model {quoted(absent, len(absent))}"
            if not sum_runs and (repeated := [m for m, each in found.items() if len(each) > 1]):
                yield (
                    f"{who} has several images for model {quoted(repeated)}; if they are runs, "
                    "add them up with sum_runs=True (--sum-runs)"
                )
            elif len({tuple(sorted(each)) for each in found.values()}) > 1:
                sizes = [
                    f"{model!r} has {quoted(each) if any(each) else len(each)}"
                    for model, each in found.items()
                ]
                yield f"{who} needs the same runs for every model, but {'; '.join(sizes)}"


def is_path(source: Any) -> bool:
    """Whether this names a file."""
    return isinstance(source, str | os.PathLike)


def _file_of(source: Any) -> str | None:
    if is_path(source):
        return str(source)
    return source.get_filename() if hasattr(source, "get_filename") else None


def describe_source(source: Any) -> str:
    """The file of an image, for a message."""
    return _file_of(source) or f"the {type(source).__name__} in memory"


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_nested(value: Any) -> bool:
    return _is_list(value) or isinstance(value, Mapping)


def _check_distinct(names: Sequence[str], kind: str) -> None:
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise InputError(f"duplicate {kind} names: {quoted(repeated)}")


def _labelled(items: Any, kind: str, names: Sequence[str] = ()) -> list[tuple[str, Any]]:
    """The items of a mapping under their keys, or those of a list under names or numbers."""
    if isinstance(items, Mapping):
        names, items = labels(items), list(items.values())
    names = names or (numbered_models if kind == "model" else numbered_subjects)(len(items))
    if len(names) != len(items):
        raise InputError(f"there are {len(items)} images for the {kind}s {quoted(names)}")
    _check_distinct(names, kind)
    return list(zip(names, items, strict=True))


def _runs(subject: str, model: str, cell: Any) -> list[Entry]:
    if isinstance(cell, Mapping):
        return [Entry(subject, model, source, run) for run, source in _labelled(cell, "run")]
    return [Entry(subject, model, source) for source in (cell if _is_list(cell) else [cell])]


def _one_for_each_model(images: Any, models: tuple[str, ...]) -> list[Entry]:
    """`models` chooses among the files of a list if it has their names, and else renames them."""
    if _is_list(images):
        stems = tuple(_IMAGE_SUFFIX.sub("", Path(_file_of(image) or "").name) for image in images)
        if all(stems) and len(set(stems)) == len(stems) and set(models) <= set(stems):
            models = stems
        for model, image, stem in zip(models, images, stems, strict=False):
            if model.casefold() in set(map(str.casefold, stems)) - {stem.casefold()}:
                raise InputError(
                    f"{describe_source(image)} would be model {model!r}, which is the name of "
                    "another file; give the models (--models) in the order of the files"
                )
    return [Entry(None, model, source) for model, source in _labelled(images, "model", models)]


def _may_be_by_model(images: Mapping[Any, Any]) -> bool:
    """Whether the keys could be models: over lists, or over labels that look more like IDs."""
    from rfxbms.evidence.columns import look_like_subjects  # pandas is slow to import

    if any(map(_is_list, images.values())):
        return True
    inner = [label for row in images.values() for label in labels(row)]
    return look_like_subjects(inner) and not look_like_subjects(labels(images))


def _from_nested(images: Any, models: tuple[str, ...]) -> list[Entry]:
    if not any(map(_is_nested, images.values() if isinstance(images, Mapping) else images)):
        return _one_for_each_model(images, models)
    rows = _labelled(images, "subject")
    if strays := [label for label, row in rows if not _is_nested(row) or not row]:
        raise InputError(f"there is no list or mapping of images for {quoted(strays)}")
    if isinstance(images, Mapping) and models and set(models) <= set(labels(images)):
        cells = [(s, model, cell) for model, row in rows for s, cell in _labelled(row, "subject")]
    elif isinstance(images, Mapping) and not models and _may_be_by_model(images):
        raise InputError(
            f"the keys {quoted(labels(images))} could be subjects or models; name the models with "
            "models=, or pass {subject: {model: image}}"
        )
    else:
        cells = [(s, m, cell) for s, row in rows for m, cell in _labelled(row, "model", models)]
    return [entry for cell in cells for entry in _runs(*cell)]


def _from_pattern(pattern: str) -> list[Entry]:
    if "{model}" not in pattern:
        raise InputError(
            f"the pattern {pattern} needs {{model}}, as in sub-{{subject}}/{{model}}.nii"
        )
    entries = []
    for fields, path in patterns.expand(pattern):
        run = "/".join(text for name, text in fields.items() if name not in ("subject", "model"))
        subject = labels([fields["subject"]])[0] if "subject" in fields else None
        entries.append(Entry(subject, labels([fields["model"]])[0], path, run))
    return entries


def _from_manifest(source: Any, encoding: str | None, sheet: str | None) -> list[Entry]:
    from rfxbms.evidence.columns import names_runs  # pandas is slow to import
    from rfxbms.io.labels import read_labels, with_usual_names

    required = ["subject", "model", "path"]
    origin = str(source) if is_path(source) else "the manifest"
    frame = read_labels(source, required, encoding, sheet) if is_path(source) else source
    with naming(origin):
        frame = with_usual_names(frame, required)
    is_blank = (frame[required].isna() | (frame[required] == "")).any(axis=1)
    if rows := [number for number, blank in enumerate(is_blank, 1) if blank]:
        raise InputError(f"{origin}: a subject, model or path is blank in row {quoted(rows)}")
    paths = list(frame["path"])
    if is_path(source):
        paths = [Path(source).parent / os.path.expanduser(path) for path in paths]  # noqa: PTH111
    runs = ["/".join(labels(row)) for row in frame.loc[:, frame.columns.map(names_runs)].to_numpy()]
    return list(map(Entry, labels(frame["subject"]), labels(frame["model"]), paths, runs))


def _entries(
    images: Any, models: tuple[str, ...], encoding: str | None, sheet: str | None
) -> list[Entry]:
    if patterns.is_pattern(images):
        return _from_pattern(os.fspath(images))
    if _is_nested(images):
        return _from_nested(images, models)
    if hasattr(images, "columns") or (is_path(images) and not _IMAGE_SUFFIX.search(str(images))):
        return _from_manifest(images, encoding, sheet)
    raise InputError(
        "the images must be a manifest, a pattern, nested mappings or lists, or one 4-D image for "
        f"each of several models, not {describe_source(images)}"
    )


def find_images(
    images: Any,
    models: Sequence[str] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Catalogue:
    """List the images of any source that `random_effects_maps` takes."""
    if isinstance(images, Catalogue):
        return images
    wanted = () if models is None else labels([models] if isinstance(models, str) else models)
    _check_distinct(wanted, "model")
    entries = _entries(images, wanted, encoding, sheet)
    found = tuple(dict.fromkeys(entry.model for entry in entries))
    if unknown := [model for model in wanted if model not in found]:
        raise InputError(f"there are no images of model {quoted(unknown)}, only of {quoted(found)}")
    if not entries:
        raise InputError("there are no images")
    subjects = dict.fromkeys(entry.subject for entry in entries if entry.subject is not None)
    chosen = set(wanted or found)
    return Catalogue([e for e in entries if e.model in chosen], tuple(subjects), wanted or found)
