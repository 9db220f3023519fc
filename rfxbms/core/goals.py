"""How well a sampler must know the evidence."""

from typing import Any

OMNIBUS_RISK_ERROR = 0.01

# The log evidence must be known at least to the cap, past which its own standard error is not to
# be trusted. The first share of the budget also goes towards a multiple of the target error of EP.
EVIDENCE_ERROR_CAP = 0.25
_EVIDENCE_ERROR_RATIO = 25.0
_EARLY_SHARE = 0.1


def meets_evidence_goals(error: Any, risk_error: Any, target_error: Any, spent: Any) -> Any:
    """Whether these errors will do, once this share of the budget is spent."""
    is_precise = (error <= _EVIDENCE_ERROR_RATIO * target_error) | (spent >= _EARLY_SHARE)
    return is_precise & (error <= EVIDENCE_ERROR_CAP) & (risk_error <= OMNIBUS_RISK_ERROR)
