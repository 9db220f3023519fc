"""The choices that both the functions and the command line offer. Nothing heavy is imported."""

METHODS = ("auto", "exact", "gibbs", "nuts", "vb")

METRIC_CHOICES = (
    "log-evidence, free-energy or elpd (taken as they are); bic, aic or deviance (-x/2); "
    "nll (-x); weights (log x)"
)

NUM_WARMUP = 500
