"""Inputs and helpers that several test files use."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
STUDIES = ("wu2020", "molter-mohr-ddm", "molter-mohr-long", "bruckner2020", "bmsr", "frassle2016")

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the published data are not here")


def reference(name):
    return json.loads((SHARED / "reference" / name).read_text())


def published(study, name="lme.csv"):
    return np.loadtxt(SHARED / "data" / study / name, delimiter=",", skiprows=1)


def noise(*shape, scale=2.0, seed=0):
    return np.random.default_rng(seed).normal(-100, scale, shape)


def tables(num_subjects, num_models):
    """A Hypothesis strategy: weak, strong and overwhelming evidence, with ties."""
    cells = st.one_of(st.floats(-1, 1), st.floats(-30, 30), st.sampled_from([0.0, -800.0]))
    return arrays.arrays(float, (num_subjects, num_models), elements=cells)


def close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def python(code, **environment):
    """Run code in a fresh process, and return what it printed."""
    command = [sys.executable, "-W", "error", "-c", code]
    done = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, **environment}, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
