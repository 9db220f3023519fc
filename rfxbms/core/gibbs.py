"""The true posterior by sampling: the course of a run, and the decision to stop.

A run alternates between two phases. In warm-up, the jumps are fitted again after each round, whose
draws are thrown away. After it the jumps are fixed and the draws are tallied. If the tally shows
that the chains still drift, or move too slowly, it is thrown away and the run goes back to warm-up,
in the second case with twice the sweeps between draws. It ends when its errors are small enough.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from rfxbms.core import tally as tallies
from rfxbms.core.goals import meets_evidence_goals
from rfxbms.core.likelihood import (
    Centred,
    LogEvidence,
    Study,
    against_null,
    centre,
    omnibus_risk_error,
)
from rfxbms.core.noise import split
from rfxbms.core.prior import Prior
from rfxbms.core.proposal import Proposal, fit_proposal
from rfxbms.core.rounds import DRAWS_PER_ROUND, Round, Traits, run_round
from rfxbms.core.tally import Tally

# A run draws at least this many over its target error, so that rare winners are seen.
_FEWEST_DRAWS = 8.0

# A tally is kept while its autocorrelation time is under so many draws, plus a share of its length
# that makes any bias from its start small beside its standard error.
_LONGEST_AUTOCORRELATION = 4.0
_AUTOCORRELATION_SHARE = 0.02
_LARGEST_DRIFT = 4.0

# A model that holds no subject gains one at a rate in proportion to its prior count, and the
# subject can then move on to another. Where up to so many models have less than a count of 1
# between them, a peak that no chain has found yet takes that much longer to rule out.
_MODELS_PER_COUNT = 16


class Goal(NamedTuple):
    """When to stop."""

    standard_error: float | Array
    max_sweeps: float | Array  # in each chain
    waits_for_evidence: bool | Array


class Estimate(NamedTuple):
    """What a run has found so far."""

    expected_frequency: Array
    exceedance_probability: Array
    standard_error: Array
    log_evidence: LogEvidence
    log_evidence_error: Array
    omnibus_risk_error: Array
    attribution: Array
    num_draws: Array
    r_hat: Array
    effective_sample_size: Array
    progress: Array  # the draws made, as a share of those that EP needs
    is_mixed: Array
    converged: Array  # but for the evidence


class Run(NamedTuple):
    """All that passes from one round to the next."""

    key: Array
    counts: Array  # (draws, K, chains): the last round's
    proposal: Proposal
    tally: Tally
    log_pivot: Array
    warm_up_left: Array  # rounds
    thinning: Array  # sweeps for each draw
    restarts: Array
    sweeps: Array  # in each chain
    has_tally: Array  # whether the tally is one to keep, and holds the last round
    estimate: Estimate  # of that tally
    is_finished: Array


def _refit(counts: Array, study: Study) -> Proposal:
    chains = jnp.tile(jnp.arange(counts.shape[-1]), len(counts))
    return fit_proposal(tallies.side_by_side(counts), chains, study)


def start_run(
    key: Array,
    log_evidence: Float[Array, "subjects models"],
    prior: Prior,
    *,
    num_chains: int,
) -> Run:
    """Start half of the chains from the prior, and half from each subject's own evidence."""
    tables = centre(log_evidence)
    study = Study.of(tables, prior.model_counts)
    num_subjects = len(log_evidence)
    shares = study.likelihood / study.likelihood.sum(axis=1, keepdims=True)
    own = (shares * study.present[:, None]).sum(axis=0)
    counts = jnp.tile(own[:, None] * (jnp.arange(num_chains) % 2), (DRAWS_PER_ROUND, 1, 1))
    tally = tallies.empty(num_subjects, len(study.prior), len(prior.counts), num_chains)
    zero, no = jnp.zeros((), counts.dtype), jnp.bool(False)
    shapes = jax.eval_shape(
        lambda: (
            _refit(counts, study),
            _estimate(tally, tables, prior, Goal(1.0, 1.0, True), zero, no),
        )
    )
    proposal, estimate = jax.tree.map(jnp.zeros_like, shapes)
    return Run(
        key=key,
        counts=counts,
        proposal=proposal,
        tally=tally,
        log_pivot=zero,
        # The posterior of a larger study is narrower, and takes more fits to close in on.
        warm_up_left=jnp.int32(max(1, (num_subjects // 64).bit_length())),
        thinning=jnp.int32(1),
        restarts=jnp.int32(0),
        sweeps=jnp.int32(0),
        has_tally=no,
        estimate=estimate,
        is_finished=no,
    )


def _estimate(
    tally: Tally,
    tables: Centred,
    prior: Prior,
    goal: Goal,
    memory: Array,
    is_mixed: Array,
) -> Estimate:
    exceedance, error = tallies.exceedance(tally, memory)
    centred_log_evidence, evidence_error = tallies.log_evidence(tally.log_bridge)
    evidence = against_null(tables, centred_log_evidence, prior.null_frequencies)
    num_draws, mixing = tallies.num_draws(tally), tallies.mixing(tally)
    shortfall = jnp.maximum(
        (error.max() / goal.standard_error) ** 2, _FEWEST_DRAWS / goal.standard_error / num_draws
    )
    alpha = prior.model_counts + tally.watched[:-1].sum(axis=-1) / num_draws
    return Estimate(
        expected_frequency=alpha / alpha.sum(),
        exceedance_probability=exceedance,
        standard_error=error,
        log_evidence=evidence,
        log_evidence_error=evidence_error,
        omnibus_risk_error=omnibus_risk_error(evidence.over_null, evidence_error),
        attribution=tally.attribution / num_draws,
        num_draws=num_draws,
        r_hat=mixing.r_hat,
        effective_sample_size=num_draws / jnp.maximum(mixing.autocorrelation_time, 1),
        progress=1 / shortfall,
        is_mixed=is_mixed,
        converged=is_mixed & (shortfall <= 1),
    )


def advance_run(
    run: Run,
    log_evidence: Float[Array, "subjects models"],
    prior: Prior,
    goal: Goal,
    *,
    traits: Traits,
    num_shards: int,
    spread: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> Run:
    """Do one round.

    The chains are cut into shards, and `spread` may share `function(shards, rest)` among devices.
    """
    tables = centre(log_evidence)
    study = Study.of(tables, prior.model_counts)
    keys = split(run.key, 1 + num_shards)
    is_warm_up = run.warm_up_left > 0
    proposal = lax.cond(run.has_tally, lambda: run.proposal, lambda: _refit(run.counts, study))

    def over_shards(shards: tuple[Array, Array, Array], shared: Round) -> tuple[Array, Tally]:
        return lax.map(
            lambda shard: run_round(shard[0], shard[1], shard[2], shared, traits), shards
        )

    chains = jnp.arange(run.counts.shape[-1]).reshape(num_shards, -1)
    shards = (keys[1:], jnp.stack(jnp.split(run.counts[-1], num_shards, axis=-1)), chains)
    shared = Round(study, prior, proposal, run.thinning, run.log_pivot, is_warm_up)
    counts, latest = spread(over_shards)(shards, shared)
    counts, latest = tallies.side_by_side(counts), tallies.join(latest)
    tally = lax.cond(run.has_tally, lambda: tallies.merge(run.tally, latest), lambda: latest)
    sweeps = run.sweeps + DRAWS_PER_ROUND * run.thinning

    autocorrelation_time, drift, _ = tallies.mixing(tally)
    is_slow = (
        autocorrelation_time > _LONGEST_AUTOCORRELATION + _AUTOCORRELATION_SHARE * tally.length
    )
    is_drifting = drift > _LARGEST_DRIFT
    is_mixed = ~is_slow & ~is_drifting
    # Late in the budget, a doubtful tally that says so is worth more than a fresh start.
    restarts = ~is_warm_up & ~is_mixed & (sweeps < goal.max_sweeps / 3)
    # Better jumps usually cure a drift, so it leads to more sweeps only now and then.
    slows_down = restarts & (~is_drifting | (run.restarts % 3 == 2))
    has_tally = ~is_warm_up & ~restarts

    births = study.prior.min() * max(len(study.prior), _MODELS_PER_COUNT)
    memory = jnp.maximum(1 / (births * run.thinning), 1)
    estimate = _estimate(tally, tables, prior, goal, memory, is_mixed)
    has_evidence = meets_evidence_goals(
        estimate.log_evidence_error,
        estimate.omnibus_risk_error,
        goal.standard_error,
        sweeps / goal.max_sweeps,
    )
    is_done = estimate.converged & (has_evidence | jnp.logical_not(goal.waits_for_evidence))
    return Run(
        key=keys[0],
        counts=counts,
        proposal=proposal,
        tally=tally,
        log_pivot=tallies.log_evidence(tally.log_bridge)[0],
        warm_up_left=jnp.where(is_warm_up, run.warm_up_left - 1, restarts),
        thinning=jnp.where(slows_down, 2 * run.thinning, run.thinning),
        restarts=run.restarts + restarts,
        sweeps=sweeps,
        has_tally=has_tally,
        estimate=estimate,
        is_finished=has_tally & (is_done | (sweeps >= goal.max_sweeps)),
    )
