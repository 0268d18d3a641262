"""The code in the manual and the README runs."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from manual.caps import capped
from markdown_it import MarkdownIt

import mcicjm as jm

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    *sorted((ROOT / "docs").glob("*.md")),
    *sorted(ROOT.glob("docs/api/*")),
]


def fences(page):
    return [token for token in MarkdownIt().parse(page.read_text("utf-8")) if token.type == "fence"]


def python_blocks(page):
    """Padded, so that a traceback gives the page's own line numbers."""
    return ["\n" * (f.map[0] + 1) + f.content for f in fences(page) if f.info == "python"]


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.stem)
def test_page_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    request.addfinalizer(lambda: plt.close("all"))
    namespace = {"__name__": "__main__"}
    arviz_figures = set()  # ArviZ switches off the spare cells of its grids
    with capped():
        for block in python_blocks(page):
            before = set(plt.get_fignums())
            exec(compile(block, page, "exec"), namespace)
            if "az.plot_" in block:
                arviz_figures |= set(plt.get_fignums()) - before
        for number in plt.get_fignums():
            figure, of_arviz = plt.figure(number), number in arviz_figures
            assert all(ax.has_data() for ax in figure.axes if ax.axison or not of_arviz)
            figure.savefig(f"figure{number}.png")


def test_no_python_escapes_under_another_label():
    labels = {fence.info for page in PAGES for fence in fences(page)}
    assert labels <= {"python", "bash", "r", "text", "{toctree}", "{eval-rst}"}


def test_every_plot_is_drawn_on_some_page():
    code = "".join(block for page in PAGES for block in python_blocks(page))
    assert set(re.findall(r"jm\.plots\.(\w+)\(", code)) == set(jm.plots.__all__)
