"""Labels that repeat, held as numbers so that the text of each is looked at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd


class Coded(NamedTuple):
    """Labels, as positions in a list of the distinct ones in order of first appearance."""

    codes: np.ndarray
    names: list[str]

    @classmethod
    def of(cls, labels: Sequence[str] | np.ndarray) -> "Coded":
        """Code some labels."""
        codes, names = pd.factorize(np.asarray(labels, object))
        return cls(codes, names.tolist())

    def at(self, row: int) -> str:
        """One row's label."""
        return self.names[self.codes[row]]

    def without_case(self) -> "Coded":
        """Labels that differ only in letter case as one, spelled as it first was."""
        folded = Coded.of([name.casefold() for name in self.names])
        _, firsts = np.unique(folded.codes, return_index=True)
        return Coded(folded.codes[self.codes], [self.names[k] for k in firsts])
