"""Every example in the README and the docs runs, in a folder that starts with one table."""

import re
import shlex
import shutil

import pytest

import rfxbms
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.filterwarnings("ignore::FutureWarning:arviz")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_the_links_lead_somewhere(page, cli, tmp_path, monkeypatch):
    shutil.copy(ROOT / "rfxbms" / "data" / "demo.csv", tmp_path / "lme.csv")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("rfxbms "):
            done = cli(*shlex.split(line, comments=True)[1:])
            assert (done.status, done.err) == (0, ""), line
    for file, heading in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        assert (page.parent / file).exists(), file
        if heading:
            target = (page.parent / file).read_text("utf-8").lower().replace("`", "")
            assert f"# {heading.replace('-', ' ')}\n" in target, (file, heading)


def test_the_readme_shows_what_the_demo_prints(cli):
    assert blocks(PAGES[0], "text") == [cli("demo").out]


def test_every_public_name_is_in_the_reference():
    for module, pages in ((rfxbms, ["api"]), (rfxbms.plots, ["plots", "power", "maps"])):
        text = "".join((ROOT / "docs" / f"{page}.md").read_text("utf-8") for page in pages)
        assert [name for name in module.__all__ if not re.search(rf"[`.]{name}[`(]", text)] == []
