"""What only a fresh process can show: settings, compiles, terminals and installation."""

import collections
import io
import shutil
import subprocess
import sys

import pytest

from rfxbms.runtime import progress
from rfxbms.runtime.batching import padded_size
from tests.support import ROOT, python


def test_no_jax_setting_changes():
    code = """
import os, jax, numpy as np
before = dict(jax.config.values), dict(os.environ)
import rfxbms
result = rfxbms.random_effects(np.eye(14, 3))
print(result.exceedance_probability.dtype, jax.numpy.ones(1).dtype)
print(before[0].items() <= dict(jax.config.values).items(), before[1] == dict(os.environ))
"""
    assert python(code).split() == ["float64", "float32", "True", "True"]


def test_twenty_sizes_compile_each_kernel_at_most_three_times():
    code = """
import jax.monitoring, numpy as np, rfxbms

def record(event, seconds, fun_name="", **_):
    if event.endswith("backend_compile_duration"):
        print(fun_name)

jax.monitoring.register_event_duration_secs_listener(record)
for size in np.linspace(20, 60, 20).astype(int):
    table = np.random.default_rng(size).normal(size=(size, 3))
    rfxbms.random_effects(table).likeliest_frequency
    rfxbms.random_effects(table, method="vb")
"""
    compiles = collections.Counter(python(code).split())
    assert len(compiles) == 4
    assert max(compiles.values()) <= 3


def test_padding_is_small_and_has_few_sizes():
    assert all(size <= padded_size(size) < max(size + 16, 1.13 * size) for size in range(1, 30_000))
    assert {padded_size(size) for size in range(20, 61)} == {32, 48, 64}


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_only(monkeypatch, is_terminal):
    stream = io.StringIO()
    monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    with progress.progress_bar("sampling", 2) as advance:
        advance(1)
    assert ("sampling" in stream.getvalue()) == is_terminal


def test_an_installed_wheel_runs_the_demo(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "rfxbms", source / "rfxbms")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    target = tmp_path / "site"
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    code = f"""
import sys
sys.path.insert(0, {str(target)!r})
import rfxbms.cli.main
print(rfxbms.__file__)
rfxbms.cli.main.main(["demo"])
"""
    printed = python(code)
    assert printed.startswith(str(target))
    assert "24 subjects, 3 models" in printed
    assert (target / "rfxbms" / "py.typed").exists()
