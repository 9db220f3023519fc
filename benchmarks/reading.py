"""`read_evidence` beside `pandas.read_csv`, which only parses."""

import tempfile
from pathlib import Path

import pandas as pd

import rfxbms
from benchmarks.measure import Row, duration, first_and_warm, simulate

TARGET = 3


def layouts():
    """Each table, with the dialect that it is saved in."""
    bare = pd.DataFrame(simulate((100_000, 20), 2.0), columns=[f"m{k}" for k in range(20)])
    wide = bare.rename_axis("subject").rename(index="s{}".format).reset_index()
    yield "no IDs", bare, {}
    yield "with IDs", wide, {}
    yield "with IDs, 2 decimals", wide.round(2), {}
    yield "semicolons and decimal commas", wide, {"sep": ";", "decimal": ","}
    yield "long", wide.melt("subject", var_name="model"), {}


def files():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        for name, frame, dialect in layouts():
            frame.to_csv(path, index=False, **dialect)
            _, theirs = first_and_warm(lambda dialect=dialect: pd.read_csv(path, **dialect), 3)
            _, ours = first_and_warm(lambda: rfxbms.read_evidence(path, metric="elpd"), 3)
            yield Row(
                f"Read 100,000 × 20 from CSV, {name}",
                f"{duration(ours)}; pandas.read_csv {duration(theirs)}: "
                f"**{ours / theirs:.1f}×** its time",
                f"≤ {TARGET}×",
                ours <= TARGET * theirs,
            )
