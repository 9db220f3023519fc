"""Do groups of subjects share their frequencies? (Rigoux et al. 2014, NeuroImage 84:971)"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rfxbms.engines.problem import Settings
from rfxbms.evidence.checks import Checked, check_evidence, check_values
from rfxbms.evidence.matching import named_tables
from rfxbms.evidence.table import Evidence
from rfxbms.io.factors import read_families
from rfxbms.results.groups import MOST_GROUPS_TO_PARTITION, GroupsResult
from rfxbms.selection import analyse, warn_unless_converged


def _pooled(groups: dict[str, Evidence]) -> Checked:
    subjects = tuple(f"{name}: {each}" for name, t in groups.items() for each in t.subjects)
    values = np.vstack([table.values for table in groups.values()])
    return check_evidence(Evidence(values, subjects, next(iter(groups.values())).models), "raise")


def _merged(groups: list[Evidence], mergers: Sequence[tuple[int, ...]]) -> Checked:
    """One batch of all the mergers, filled up with absent subjects, which compiles once."""
    tables = [np.vstack([groups[g].values for g in merger]) for merger in mergers]
    values = np.full((len(tables), max(map(len, tables)), tables[0].shape[1]), np.nan)
    for padded, table in zip(values, tables, strict=True):
        padded[: len(table)] = table
    return check_values(Evidence(values, models=groups[0].models), "drop")


def between_groups(
    groups: Any,
    *,
    prior: Any = 1.0,
    method: str = "auto",
    families: Any = None,
    missing: str = "raise",
    seed: int = 0,
    **sampling: Any,
) -> GroupsResult:
    """Find whether groups of different subjects come from populations with the same frequencies.

    Parameters
    ----------
    groups : mapping
        Each group's name and its table of log evidences. Models are matched by name.
    prior, method, families, missing, seed, **sampling
        As for `random_effects`. With families, `probability_same` and `partitions` are still about
        the frequencies of the models. To compare the families' alone, pass `family_evidence`.

    Returns
    -------
    GroupsResult
        With `probability_same`, `partitions`, `probability_higher`, and each group's own result.

    Examples
    --------
    >>> patients, controls = [[0, -9]] * 14, [[-9, 0]] * 14
    >>> between_groups({"patients": patients, "controls": controls}).probability_same < 1e-5
    True
    """
    settings = Settings(method, seed, **sampling).checked()
    checked = {
        name: check_evidence(t, missing) for name, t in named_tables(groups, "group").items()
    }
    tables = {name: each.single("between_groups") for name, each in checked.items()}
    grouping = read_families(families, next(iter(tables.values())).models)

    jobs = [*checked.values(), _pooled(tables)]
    sizes = range(2, len(tables)) if len(tables) <= MOST_GROUPS_TO_PARTITION else ()
    mergers = [m for size in sizes for m in itertools.combinations(range(len(tables)), size)]
    if mergers:
        jobs.append(_merged(list(tables.values()), mergers))
    results = []
    for number, job in enumerate(jobs):
        # Each analysis has its own seed, so that their errors are independent.
        own = settings._replace(seed=(settings.seed + number) % 2**63)
        results.append(analyse(job, prior, grouping, own))
        warn_unless_converged(results[-1])
    return GroupsResult(
        dict(zip(tables, results, strict=False)),
        results[len(tables)],
        tuple(mergers),
        results[-1] if mergers else None,
    )
