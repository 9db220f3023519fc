"""Choose a method, and run it."""

from rfxbms.engines import exact, gibbs, variational
from rfxbms.engines.problem import Problem, Settings
from rfxbms.engines.solution import Solution


def method_for(method: str, num_subjects: int, num_models: int, *, is_single: bool) -> str:
    """The method that runs when this one is asked for."""
    if method != "auto":
        return method
    limit = exact.AFFORDABLE_ONCE if is_single else exact.AFFORDABLE
    return "exact" if exact.Size.of(num_subjects, num_models).is_within(limit) else "gibbs"


def solve(problem: Problem, settings: Settings) -> Solution:
    """The posterior of every table."""
    method = method_for(settings.method, *problem.tables.shape[1:], is_single=problem.is_single)
    if method == "nuts":
        from rfxbms.engines import nuts  # NumPyro takes half a second to import

        return nuts.solve(problem, settings)
    if method == "gibbs":
        return gibbs.solve(problem, settings)
    return (exact if method == "exact" else variational).solve(problem)
