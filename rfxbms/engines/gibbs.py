"""`method="gibbs"`: the true posterior, sampled until its errors are small enough."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from rfxbms.core import gibbs as kernels
from rfxbms.core.noise import fold_in, random_key
from rfxbms.core.prior import Prior
from rfxbms.core.tally import NUM_GROUPS
from rfxbms.engines.problem import Problem, Settings
from rfxbms.engines.solution import (
    Chains,
    MonteCarlo,
    SampledSolution,
    draw_log_frequencies,
    thinned,
)
from rfxbms.runtime.batching import (
    Collector,
    across,
    over_group,
    pad_rows,
    pad_subjects,
    padded_size,
    power_of_two_within,
)
from rfxbms.runtime.devices import devices, on_cpu, run_tasks
from rfxbms.runtime.progress import progress_bar

# Enough for the spread between chains to give a standard error to within a tenth.
_FEWEST_CHAINS = 64

# An accelerator is kept busy with about so many cells (tables × chains × N × K) at a time.
_ACCELERATOR_CELLS = 2**25
_MOST_ACCELERATOR_CHAINS = 1024
_MOST_ACCELERATOR_TABLES = 1024

# Independent draws reach any standard error e within 1 / (4 e²). The default budget is a multiple
# of that: as large as so many operations pay for, within these bounds.
_BUDGET_OPERATIONS = 2e6
_BUDGET_MULTIPLES = (10, 400)


class _Plan(NamedTuple):
    """What decides a run, beside the table and the prior."""

    seed: int
    goal: kernels.Goal
    num_chains: int
    group_size: int  # the tables that run side by side


def _plan_for(problem: Problem, settings: Settings) -> _Plan:
    tables, standard_error = problem.tables, settings.target_error(problem)
    num_tables, num_subjects, num_models = tables.shape
    fit = max(power_of_two_within(_ACCELERATOR_CELLS // tables[0].size), _FEWEST_CHAINS)
    if problem.is_single:
        share = NUM_GROUPS * -(-_FEWEST_CHAINS // (NUM_GROUPS * len(devices())))
        num_chains = len(devices()) * (share if on_cpu() else min(fit, _MOST_ACCELERATOR_CHAINS))
        group_size = 1
    else:
        num_chains = _FEWEST_CHAINS
        enough = power_of_two_within(2 * num_tables - 1)
        per_device = 1 if on_cpu() else min(fit // num_chains, _MOST_ACCELERATOR_TABLES, enough)
        group_size = per_device * len(devices())
    max_sweeps = settings.max_sweeps
    if max_sweeps is None:
        operations = (num_subjects + 200) * (num_models + 20)  # in one sweep of one chain
        multiple = np.clip(_BUDGET_OPERATIONS / operations, *_BUDGET_MULTIPLES)
        max_sweeps = max(multiple / (4 * standard_error**2) / num_chains, 1000)
    return _Plan(
        settings.seed, kernels.Goal(standard_error, float(max_sweeps)), num_chains, group_size
    )


@functools.cache
def _compiled(
    num_chains: int, has_even_prior: bool, shares_chains: bool, targets: tuple[Any, ...]
) -> tuple[Callable[..., Any], ...]:
    """The two steps of a run. The devices share the chains of one table, or a group's tables."""
    by_chain, by_table = (targets, targets[:1]) if shares_chains else (targets[:1], targets)

    def start_run(stream: Array, table: Array, prior: Prior, seed: int) -> kernels.Run:
        key = fold_in(random_key(seed), stream)
        return kernels.start_run(key, table, prior, num_chains=num_chains)

    def advance_run(*arguments: Any) -> tuple[kernels.Run, kernels.Estimate]:
        return kernels.advance_run(
            *arguments,
            has_even_prior=has_even_prior,
            num_shards=len(by_chain),
            spread=functools.partial(across, by_chain),
        )

    return over_group(start_run, by_table), over_group(advance_run, by_table)


class _Outcome(NamedTuple):
    estimate: kernels.Estimate  # with a leading axis of one row
    counts: np.ndarray | None  # (chains, draws, K)


def _sample_group(
    problem: Problem,
    indices: np.ndarray,
    plan: _Plan,
    keeps_counts: bool,
    advance_bar: Callable[[float], object],
) -> list[_Outcome]:
    """Run some of the tables side by side. Each one's outcome is taken when it finishes."""
    tables, prior, _ = problem
    has_even_prior = bool(np.ptp(prior.counts) == 0)
    start, advance = _compiled(plan.num_chains, has_even_prior, problem.is_single, devices())
    padded = pad_rows(indices, plan.group_size)
    group = pad_subjects(tables[padded], padded_size(tables.shape[1]))
    run = start((problem.stream(padded), group), (prior, plan.seed))

    outcomes: dict[int, _Outcome] = {}
    rounds: list[list[np.ndarray]] = [[] for _ in indices]
    count_type = np.min_scalar_type(tables.shape[1])
    shown = 0.0
    while len(outcomes) < len(indices):
        run, estimate = advance((run, group), (prior, plan.goal))
        has_tally, is_finished = np.asarray(run.has_tally), np.asarray(run.is_finished)
        for row in set(range(len(indices))) - outcomes.keys():
            if keeps_counts and has_tally[row]:
                rounds[row].append(np.asarray(run.counts)[row].astype(count_type))
            else:
                rounds[row].clear()
            if is_finished[row]:
                counts = np.concatenate(rounds[row]).transpose(2, 0, 1) if keeps_counts else None
                mine = jax.tree.map(lambda part, row=row: np.asarray(part)[[row]], estimate)
                outcomes[row] = _Outcome(mine, counts)
        progress = np.where(has_tally, np.minimum(np.asarray(estimate.progress), 1), 0)
        done = len(indices) if len(outcomes) == len(indices) else progress[: len(indices)].sum()
        advance_bar(max(done - shown, 0))
        shown = max(done, shown)
    return [outcomes[row] for row in range(len(indices))]


def _sample(
    problem: Problem,
    indices: np.ndarray,
    plan: _Plan,
    keeps_counts: bool,
    receive: Callable[[int, _Outcome], None],
) -> None:
    """Hand each table's outcome to `receive`. It depends on the seed and the table's stream."""

    def run_group(start: int) -> None:
        group = indices[start : start + plan.group_size]
        outcomes = _sample_group(problem, group, plan, keeps_counts, advance_bar)
        for index, outcome in zip(group, outcomes, strict=True):
            receive(index, outcome)

    with progress_bar("sampling", len(indices)) as advance_bar:
        run_tasks(run_group, range(0, len(indices), plan.group_size))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class GibbsSolution(SampledSolution):
    """The result of the Gibbs sampler."""

    method = "gibbs"
    plan: _Plan
    kept_counts: np.ndarray | None

    def counts(self, rows: slice) -> list[np.ndarray]:
        if self.kept_counts is not None:
            return [self.kept_counts]
        # A batch's draws would fill the memory, so they are drawn again.
        indices = np.arange(len(self.tables))[rows]
        outcomes: dict[int, Any] = {}
        _sample(self.problem, indices, self.plan, True, outcomes.__setitem__)
        return [outcomes[index].counts for index in indices]

    def chains(self, rng: np.random.Generator, num_draws: int) -> Chains:
        joined = self.counts(slice(1))[0].reshape(NUM_GROUPS, -1, self.tables.shape[2])
        alpha = self.prior.model_counts + thinned(joined, num_draws)
        return Chains(draw_log_frequencies(rng, alpha), {})

    def shortfall(self) -> str:
        errors, goal = self.monte_carlo, self.plan.goal
        return (
            f"at max_sweeps = {goal.max_sweeps:,.0f} the standard errors were up to "
            f"{errors.exceedance_error.max():.2g} for the exceedance probabilities (target "
            f"{goal.standard_error:g}), {errors.omnibus_risk_error.max():.2g} for the omnibus risk "
            f"(target {kernels.OMNIBUS_RISK_ERROR:g}) and {errors.log_evidence_error.max():.2g} "
            "for the log evidence, and the chains may not have settled; raise max_sweeps"
        )


def solve(problem: Problem, settings: Settings) -> GibbsSolution:
    """Sample every table until it reaches the standard error, or its budget of sweeps."""
    tables, plan = problem.tables, _plan_for(problem, settings)
    collector = Collector(len(tables))
    kept: list[np.ndarray | None] = [None]

    def receive(index: int, outcome: _Outcome) -> None:
        collector.put(index, outcome.estimate)
        kept[0] = outcome.counts

    _sample(problem, np.arange(len(tables)), plan, problem.is_single, receive)
    found = collector.whole
    return GibbsSolution(
        problem=problem,
        model_frequency=found.expected_frequency,
        exceedance_probability=found.exceedance_probability,
        log_evidence=found.log_evidence,
        converged=found.converged,
        monte_carlo=MonteCarlo(
            found.standard_error,
            found.log_evidence_error,
            found.omnibus_risk_error,
            found.num_draws.astype(int),
            found.r_hat,
            found.effective_sample_size,
            divergences=np.zeros(len(tables), int),
        ),
        plan=plan,
        shares=found.attribution[:, : tables.shape[1]],
        kept_counts=kept[0],
    )
