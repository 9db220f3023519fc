"""Figures of results: a result goes in, and Matplotlib axes come out."""

from rfxbms.plots.bars import exceedance, frequencies
from rfxbms.plots.bayes import bayes_factors
from rfxbms.plots.families import factors, shares
from rfxbms.plots.heatmap import attribution
from rfxbms.plots.panels import overview
from rfxbms.plots.planning import confusion, power, sample_size
from rfxbms.plots.points import averages, groups, leave_one_out, robustness
from rfxbms.plots.posterior import densities
from rfxbms.plots.slices import maps_overview

__all__ = [
    "attribution",
    "averages",
    "bayes_factors",
    "confusion",
    "densities",
    "exceedance",
    "factors",
    "frequencies",
    "groups",
    "leave_one_out",
    "maps_overview",
    "overview",
    "power",
    "robustness",
    "sample_size",
    "shares",
]
