"""The prior over models, or over families of them (Penny et al. 2010, PLoS Comput Biol 6:e1000709).

A family's prior count is split evenly among its members, and so is its share of 1 / F under the
null hypothesis. The sum of a family's α is its own α.
"""

from typing import Any, NamedTuple


class Prior(NamedTuple):
    """It holds NumPy or JAX arrays, and its methods return the same kind."""

    counts: Any  # (F,): α₀ of what is compared, which is the models if there are no families
    membership: Any = None  # (F, K) of zeros and ones

    def _split(self, amounts: Any) -> Any:
        return (amounts / self.membership.sum(axis=1)) @ self.membership

    @property
    def model_counts(self) -> Any:
        """Each model's α₀."""
        return self.counts if self.membership is None else self._split(self.counts)

    @property
    def null_frequencies(self) -> Any:
        """Each model's frequency under the null hypothesis, or None if they are all equal."""
        return None if self.membership is None else self._split(1 / len(self.counts))

    def pooled(self, values: Any) -> Any:
        """Sum the last axis, which holds the models, within families."""
        return values if self.membership is None else values @ self.membership.T

    def alpha(self, counts: Any) -> Any:
        """α of what is compared, from each model's subjects. Summed splits could round below 1."""
        return self.counts + self.pooled(counts)
