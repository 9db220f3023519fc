"""Figures of results: a result goes in, and Matplotlib axes come out."""

from rfxbms.plots.bars import exceedance, frequencies
from rfxbms.plots.factors import bayes_factors
from rfxbms.plots.heatmap import attribution
from rfxbms.plots.panels import overview
from rfxbms.plots.planning import confusion, power, sample_size
from rfxbms.plots.posterior import densities

__all__ = [
    "attribution",
    "bayes_factors",
    "confusion",
    "densities",
    "exceedance",
    "frequencies",
    "overview",
    "power",
    "sample_size",
]
