"""Files as their authors saved them, against the clean tables beside them."""

import pandas as pd
import pytest

from rfxbms import InputError, read_evidence
from tests.support import SHARED, close, needs_shared

pytestmark = needs_shared

DATA = SHARED / "data"
WU = {"metric": "nll", "models": ["RBF-UCB", "BMT-UCB"]}


@pytest.mark.parametrize(
    ("name", "options", "clean"),
    [
        ("wu2020/conceptualdiffevidence.csv", {"metric": "nll"}, "lme.csv"),
        ("wu2020/spatialdiffevidence.csv", {"metric": "nll"}, "lme_spatial.csv"),
        ("wu2020/modelFit.csv", {**WU, "where": {"context": "Conceptual"}}, "lme.csv"),
        ("wu2020/modelFit.csv", {**WU, "where": {"context": "Spatial"}}, "lme_spatial.csv"),
        ("molter-mohr-ddm/estimates.csv", {"metric": "bic", "value": "loss"}, "lme.csv"),
        ("molter-mohr-long/estimates.csv", {"metric": "bic"}, "lme.csv"),
        ("bruckner2020/part_bic_mat.csv", {"metric": "log-evidence"}, "lme.csv"),
        ("frassle2016/LogEvidenceMatrix.mat", {"metric": "free-energy"}, "lme.csv"),
        ("frassle2016/BMS.mat", {}, "lme.csv"),
    ],
)
def test_a_published_file_gives_the_clean_table(name, options, clean):
    expected = pd.read_csv((DATA / name).with_name(clean))
    evidence = read_evidence(DATA / name, **options)
    if evidence.has_model_names:
        expected = expected[list(evidence.models)]
    close(evidence.values, expected, 1e-10)


def test_repeated_rows_name_the_column_that_tells_them_apart():
    with pytest.raises(InputError, match="they differ in 'context';"):
        read_evidence(DATA / "wu2020/modelFit.csv", metric="nll")
