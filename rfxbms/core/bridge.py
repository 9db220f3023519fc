"""From another sampler's draws of r to what the Gibbs sampler gives: counts and the evidence."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from rfxbms.core import sweep as sweeps
from rfxbms.core import tally as tallies
from rfxbms.core.likelihood import LogEvidence, Study, against_null, centre, omnibus_risk_error
from rfxbms.core.noise import split
from rfxbms.core.prior import Prior
from rfxbms.core.proposal import fit_proposal

# The pivot's fixed-point iteration gains a digit or more at each step.
_PIVOT_STEPS = 8


def recover_counts(
    key: Array,
    log_r: Float[Array, "draws models"],
    log_evidence: Float[Array, "subjects models"],
    prior: Float[Array, " models"],
) -> tuple[Float[Array, "draws models"], Float[Array, "subjects models"]]:
    """Draw every subject's model given each r. Return the counts, and the mean attribution."""
    study, r = Study.of(centre(log_evidence), prior), sweeps.frequencies(log_r.T)
    counts = sweeps.count_models(sweeps.draw_models(key, study, r), r)
    return counts.T, sweeps.attribution_sum(study, r) / len(log_r)


def bridge_log_evidence(
    key: Array,
    log_r: Float[Array, "length models blocks"],
    pilot_counts: Float[Array, "models pilot"],
    log_evidence: Float[Array, "subjects models"],
    prior: Prior,
) -> tuple[LogEvidence, Array, Array]:
    """The log evidence, its standard error, and that of the omnibus risk.

    The posterior draws come in blocks that are nearly independent of each other, and of the pilot
    counts to which the proposal is fitted.
    """
    tables = centre(log_evidence)
    study = Study.of(tables, prior.model_counts)
    chains = jnp.arange(log_r.shape[-1])
    proposal = fit_proposal(pilot_counts, jnp.full(pilot_counts.shape[1], -1), study)

    def weigh(step: tuple[Array, Array]) -> tuple[Array, Array]:
        step_key, draws = step
        # A sweep's fresh draws come from the proposal, whatever its state is.
        fresh = sweeps.sweep(step_key, study, proposal, jnp.zeros_like(draws), chains)
        own = sweeps.weigh(study, proposal, draws, sweeps.frequencies(draws), chains)[1]
        return own, fresh.proposed_log_weights

    own, fresh = lax.map(weigh, (split(key, len(log_r)), log_r))

    def refine(_: Array, estimate: tuple[Array, Array]) -> tuple[Array, Array]:
        sums = tallies.bridge_terms(own, fresh, estimate[0]).sum(axis=0)
        return tallies.log_evidence(tallies.log_bridge(sums, estimate[0]))

    start = own.mean()
    centred, error = lax.fori_loop(0, _PIVOT_STEPS, refine, (start, start))
    evidence = against_null(tables, centred, prior.null_frequencies)
    return evidence, error, omnibus_risk_error(evidence.over_null, error)
