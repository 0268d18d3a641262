"""Sphinx settings. Neither building the manual nor reading it needs the network."""

from importlib.metadata import version as installed

from docutils import nodes
from latex2mathml.converter import convert

project = "mcicjm"
author = "The mcicjm developers"
copyright = f"2027, {author}"
release = installed(project)

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
default_role = "py:obj"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # the tutorial keeps its outputs, and the tests run it
nb_merge_streams = True

autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
autosummary_generate = False
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_param = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_math_renderer = "mathml"


def _math_visitor(display):
    def visit(translator, node):
        translator.body.append(convert(node.astext(), display=display))
        raise nodes.SkipNode

    return visit, None


def setup(app):
    # Browsers draw MathML themselves, where Sphinx's default would fetch MathJax.
    app.add_html_math_renderer("mathml", _math_visitor("inline"), _math_visitor("block"))
