"""Figures of results: a result goes in, and Matplotlib axes come out."""

from rfxbms.plots.bars import exceedance, frequencies
from rfxbms.plots.factors import bayes_factors
from rfxbms.plots.heatmap import attribution
from rfxbms.plots.panels import overview
from rfxbms.plots.posterior import densities
from rfxbms.plots.slices import maps_overview

__all__ = [
    "attribution",
    "bayes_factors",
    "densities",
    "exceedance",
    "frequencies",
    "maps_overview",
    "overview",
]
