"""`method="gibbs"`: the true posterior, sampled until its errors are small enough."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from rfxbms.core import gibbs as kernels
from rfxbms.core.noise import fold_in, random_key
from rfxbms.core.prior import Prior
from rfxbms.core.rounds import Traits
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

# On a CPU, a long batch of small tables hides the cost of a call behind so many of them.
_CPU_TABLES, _LONG_BATCH, _SMALL_TABLE = 16, 100, 5_000

# The draws of a batch are kept if tables × models is at most this, and otherwise drawn again.
_MOST_KEPT = 20_000

# With a small prior and a table like this, particles find the evidence sooner than more sweeps do.
_MOST_MODELS_TO_BRIDGE, _MOST_SUBJECTS_FOR_PARTICLES = 32, 128

# Independent draws reach any standard error e within 1 / (4 e²). The default budget is a multiple
# of that: as large as so many operations pay for, within these bounds.
_BUDGET_OPERATIONS = 2e6
_BUDGET_MULTIPLES = (10, 400)


class _Plan(NamedTuple):
    """What decides a run, beside the table and the prior."""

    seed: int
    goal: kernels.Goal
    num_chains: int
    group_size: int  # the tables in one call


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
        per_device = min(fit // num_chains, _MOST_ACCELERATOR_TABLES, enough)
        if on_cpu():
            is_long = num_tables >= _LONG_BATCH and tables[0].size <= _SMALL_TABLE
            per_device = _CPU_TABLES if is_long else 1
        group_size = per_device * len(devices())
    max_sweeps = settings.max_sweeps
    if max_sweeps is None:
        operations = (num_subjects + 200) * (num_models + 20)  # in one sweep of one chain
        multiple = np.clip(_BUDGET_OPERATIONS / operations, *_BUDGET_MULTIPLES)
        max_sweeps = max(multiple / (4 * standard_error**2) / num_chains, 1000)
    has_peaks = Traits.of(problem.prior).is_sparse and num_models > _MOST_MODELS_TO_BRIDGE
    suits_particles = has_peaks and num_subjects <= _MOST_SUBJECTS_FOR_PARTICLES
    goal = kernels.Goal(standard_error, float(max_sweeps), not suits_particles)
    return _Plan(settings.seed, goal, num_chains, group_size)


@functools.cache
def _compiled(
    num_chains: int,
    traits: Traits,
    shares_chains: bool,
    targets: tuple[Any, ...],
) -> tuple[Callable[..., Any], ...]:
    """The two steps of a run. The devices share the chains of one table, or a group's tables."""
    by_chain, by_table = (targets, targets[:1]) if shares_chains else (targets[:1], targets)

    def start_run(stream: Array, table: Array, prior: Prior, seed: int) -> kernels.Run:
        key = fold_in(random_key(seed), stream)
        return kernels.start_run(key, table, prior, num_chains=num_chains)

    def advance_run(
        run: kernels.Run, table: Array, prior: Prior, goal: kernels.Goal
    ) -> kernels.Run:
        spread = functools.partial(across, by_chain)
        advance = functools.partial(
            kernels.advance_run, traits=traits, num_shards=len(by_chain), spread=spread
        )
        return lax.cond(run.is_finished, lambda: run, lambda: advance(run, table, prior, goal))

    return over_group(start_run, by_table), over_group(advance_run, by_table)


def _sample_group(
    problem: Problem,
    indices: np.ndarray,
    plan: _Plan,
    keeps_counts: bool,
    advance_bar: Callable[[float], object],
) -> tuple[kernels.Estimate, list[np.ndarray]]:
    """Run some tables to their end. Give their estimates, and each one's (chains, draws, K)."""
    tables, prior, _ = problem
    start, advance = _compiled(plan.num_chains, Traits.of(prior), problem.is_single, devices())
    padded = pad_rows(indices, plan.group_size)
    group = pad_subjects(tables[padded], padded_size(tables.shape[1]))
    run = start((problem.stream(padded), group), (prior, plan.seed))

    rounds: list[list[np.ndarray]] = [[] for _ in indices]
    is_running, shown = np.ones(len(indices), bool), 0.0
    while is_running.any():
        run = advance((run, group), (prior, plan.goal))
        has_tally = np.asarray(run.has_tally)[: len(indices)]
        for row in np.flatnonzero(is_running & keeps_counts):
            rounds[row].append(
                np.asarray(run.counts)[row].astype(np.min_scalar_type(group.shape[1]))
            )
            if not has_tally[row]:
                rounds[row].clear()
        is_running = ~np.asarray(run.is_finished)[: len(indices)]
        progress = np.asarray(run.estimate.progress)[: len(indices)]
        done = np.where(is_running, np.where(has_tally, np.minimum(progress, 1), 0), 1).sum()
        advance_bar(max(done - shown, 0))
        shown = max(done, shown)
    return run.estimate, [np.concatenate(each).transpose(2, 0, 1) for each in rounds if each]


def _sample(
    problem: Problem, indices: np.ndarray, plan: _Plan, keeps_counts: bool
) -> tuple[Any, list[np.ndarray]]:
    """Likewise for any number of tables. A table's outcome depends on the seed and its stream."""
    collector, starts = Collector(len(indices)), range(0, len(indices), plan.group_size)
    counts: dict[int, list[np.ndarray]] = {}

    def run_group(start: int) -> None:
        group = indices[start : start + plan.group_size]
        estimate, counts[start] = _sample_group(problem, group, plan, keeps_counts, advance_bar)
        collector.put(start, estimate)

    with progress_bar("sampling", len(indices)) as advance_bar:
        run_tasks(run_group, starts)
    return collector.whole, [each for start in starts for each in counts[start]]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class GibbsSolution(SampledSolution):
    """The result of the Gibbs sampler."""

    method = "gibbs"
    plan: _Plan
    is_mixed: np.ndarray
    kept_counts: list[np.ndarray]

    def counts(self, rows: slice) -> list[np.ndarray]:
        indices = np.arange(len(self.tables))[rows]
        return self.kept_counts[rows] or _sample(self.problem, indices, self.plan, True)[1]

    def chains(self, rng: np.random.Generator, num_draws: int) -> Chains:
        joined = self.counts(slice(1))[0].reshape(NUM_GROUPS, -1, self.tables.shape[2])
        alpha = self.prior.model_counts + thinned(joined, num_draws)
        return Chains(draw_log_frequencies(rng, alpha), {})

    def sampling_faults(self) -> list[str]:
        error, goal = self.monte_carlo.exceedance_error.max(), self.plan.goal
        limit = f"at max_sweeps = {goal.max_sweeps:,.0f}"
        if error > goal.standard_error:
            fault = (
                f"the standard error of EP was up to {error:.2g} (target {goal.standard_error:g}"
            )
            return [f"{limit} {fault}; raise max_sweeps)"]
        return [] if self.is_mixed.all() else [f"{limit} the chains had not settled"]


def solve(problem: Problem, settings: Settings) -> GibbsSolution:
    """Sample every table until it reaches the standard error, or its budget of sweeps."""
    tables, plan = problem.tables, _plan_for(problem, settings)
    keeps_counts = len(tables) * tables.shape[2] <= _MOST_KEPT
    found, counts = _sample(problem, np.arange(len(tables)), plan, keeps_counts)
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
        is_mixed=found.is_mixed,
        kept_counts=counts,
    )
