"""Hold a sampler's log evidence to its goals, with particles where the bridge fell short."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from scipy.special import softmax

from rfxbms.core.goals import meets_evidence_goals
from rfxbms.core.likelihood import LogEvidence, against_null, centre, omnibus_risk_error
from rfxbms.core.rounds import Traits
from rfxbms.engines import particles
from rfxbms.engines.problem import Settings
from rfxbms.engines.solution import SampledSolution
from rfxbms.runtime.devices import float64, run_tasks
from rfxbms.runtime.progress import progress_bar

# Past this the two sides of the bridge hardly overlap, and its error may be understated.
_TRUSTED_BRIDGE_ERROR = 0.1

# The spread of so many independent filters gives the standard error. Each stage has four times the
# work of the last: more particles while their pool fits so many values, and then more filters.
_NUM_FILTERS, _FIRST_PARTICLES, _MOST_POOL_VALUES = 16, 1000, 2**22

# The budget, in particles × subjects, is this over the target variance: about a minute by default.
_BUDGET = 200


@jax.jit
def _judged(
    table: Array, null_frequencies: Array | None, centred: Array, error: Array
) -> tuple[LogEvidence, Array, Array]:
    evidence = against_null(centre(table), centred, null_frequencies)
    return evidence, error, omnibus_risk_error(evidence.over_null, error)


def _filter(
    likelihood: np.ndarray,
    prior: np.ndarray,
    seeds: list[int],
    work: int,
    advance: Callable[[float], object],
) -> tuple[float, float]:
    """The mean of independent estimates of the evidence, as a logarithm, and its error."""
    size = min(work, max(_MOST_POOL_VALUES // len(prior), _FIRST_PARTICLES))
    estimates = np.empty(_NUM_FILTERS * work // size)

    def run(number: int) -> None:
        rng = np.random.default_rng([*seeds, work, number])
        estimates[number] = particles.log_evidence(rng, likelihood, prior, size)
        advance(size * len(likelihood))

    run_tasks(run, range(len(estimates)))
    relative = softmax(estimates) * len(estimates)
    return estimates.max() - np.log(relative.max()), relative.std(ddof=1) / len(estimates) ** 0.5


def _by_particles(
    solution: SampledSolution, row: int, settings: Settings
) -> tuple[LogEvidence, float, float] | None:
    """The evidence of one table and its two errors, unless even the first stage costs too much."""
    table, prior = solution.tables[row], solution.prior
    present = table[~np.isnan(table[:, 0])]
    likelihood = np.exp(present - present.max(axis=1, keepdims=True))
    seeds, target = (
        [settings.seed, int(solution.problem.stream(row))],
        settings.target_error(solution.problem),
    )
    found, work, spent, budget = None, _FIRST_PARTICLES, 0, _BUDGET / target**2
    with progress_bar("omnibus risk", budget) as advance:
        while (spent := spent + _NUM_FILTERS * work * len(present)) <= budget:
            estimate = _filter(likelihood, prior.model_counts, seeds, work, advance)
            with float64():
                found = jax.device_get(_judged(table, prior.null_frequencies, *estimate))
            if meets_evidence_goals(found[1], found[2], target, 4 * spent / budget):
                break
            work *= 4
    return found


def settled(solution: SampledSolution, settings: Settings) -> SampledSolution:
    """The solution, which counts as converged only where its evidence does too."""
    target = settings.target_error(solution.problem)
    over_null, error, risk_error = map(
        np.array,
        (
            solution.log_evidence.over_null,
            solution.monte_carlo.log_evidence_error,
            solution.monte_carlo.omnibus_risk_error,
        ),
    )
    is_trusted = error <= _TRUSTED_BRIDGE_ERROR
    if Traits.of(solution.prior).is_sparse:
        for row in np.flatnonzero(
            ~(is_trusted & meets_evidence_goals(error, risk_error, target, 0))
        ):
            found = _by_particles(solution, int(row), settings)
            if found and (found[1] < error[row] or not is_trusted[row]):
                over_null[row], error[row], risk_error[row] = found[0].over_null, *found[1:]
    return dataclasses.replace(
        solution,
        log_evidence=solution.log_evidence._replace(over_null=over_null),
        monte_carlo=dataclasses.replace(
            solution.monte_carlo, log_evidence_error=error, omnibus_risk_error=risk_error
        ),
        converged=solution.converged & meets_evidence_goals(error, risk_error, target, 1),
    )
