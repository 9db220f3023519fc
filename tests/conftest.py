from types import SimpleNamespace

import pytest

from rfxbms.cli.main import build_parser, run


@pytest.fixture
def cli(capsys):
    """Run a command in this process."""

    def invoke(*words):
        status = run(build_parser().parse_args([str(word) for word in words]))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, prose=" ".join(out.split()))

    return invoke


@pytest.fixture
def saved(tmp_path):
    """Write a text file, and return its path."""

    def write(content, name="table.csv", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(encoding))
        return path

    return write
