"""The API reference and the citation keep up with the package."""

import inspect
import re
from pathlib import Path

import mcicjm as jm

ROOT = Path(__file__).parents[2]
PUBLIC = {
    (module.__name__, name): getattr(module, name)
    for module in (jm, jm.plots, jm.datasets)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


def test_every_public_name_is_listed_and_described_once():
    listed, described = [], []
    for page in (ROOT / "docs" / "api").glob("*.md"):
        text = page.read_text("utf-8")
        for module in re.findall(r"currentmodule:: (\S+)", text):
            listed += [(module, name) for name in re.findall(r"^   (\w+)$", text, re.M)]
            described += [(module, name) for name in re.findall(r"\.\. auto\w+:: (\w+)", text)]
    assert sorted(described) == sorted(PUBLIC)
    assert sorted(listed) == sorted(PUBLIC)


def test_every_public_name_has_a_docstring_of_its_own():
    # A dataclass without one is given its signature.
    bare = [key for key, own in PUBLIC.items() if (own.__doc__ or "").startswith(f"{key[1]}(")]
    assert bare + [key for key, own in PUBLIC.items() if not own.__doc__] == []


def test_citation_has_this_version():
    assert f"\nversion: {jm.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")


def test_signatures_name_the_options():
    """They are what the reference, help() and a notebook show."""
    assert list(inspect.signature(jm.Marker).parameters) == ["formula", "random", "family"]
    assert "events" in inspect.signature(jm.JointModel).parameters
    assert "<factory>" not in str([inspect.signature(c) for c in (jm.JointModel, jm.HiddenEvent)])
    assert inspect.signature(jm.Marker).parameters["family"].default == jm.Gaussian()
