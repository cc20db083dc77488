"""The manual's code runs and prints what the manual shows, and the generated pages are current."""

import re
import runpy
import shutil

import pytest

from beam_jobs import cli
from tests.docs.pages import ROOT, run_page

# PyTorch and JAX have an environment of their own, so tests/loaders runs their guide.
GUIDES = sorted(set((ROOT / "docs/guides").glob("*.md")) - {ROOT / "docs/guides/pytorch-jax.md"})
PAGES = [ROOT / "README.md", ROOT / "docs/tutorial.md", *GUIDES]


@pytest.fixture(scope="module")
def demo_inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    assert cli.main(["demo", "--inputs-only", "--output", str(folder)]) == 0
    return folder


@pytest.fixture
def checkout(demo_inputs, tmp_path, monkeypatch):
    shutil.copytree(demo_inputs, tmp_path / "out/demo")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_runs_and_prints_what_it_shows(page, checkout):
    assert run_page(page, cli.main) > 0


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_starts_with_a_command_and_its_output(page):
    languages = re.findall(r"^```(\w+)\n(?!# FILE)", page.read_text(), re.MULTILINE)
    assert languages[:2] in (["sh", "text"], ["python", "text"])


def test_a_page_that_shows_other_output_fails(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nprint('3 records in 0.5 s')\n```\n\n```text\n3 records in 9.1 s\n```\n"
    )
    assert run_page(page, cli.main) == 1
    page.write_text(page.read_text().replace("3 records in 9", "4 records in 9"))
    with pytest.raises(AssertionError, match="shows '4 records"):
        run_page(page, cli.main)


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert path.read_text() == text, "run `make docs`"


def test_the_links_of_the_readme_lead_to_files():
    links = re.findall(r"\]\(([^)#:]+)[)#]", (ROOT / "README.md").read_text())
    assert links and all((ROOT / link).exists() for link in links)
