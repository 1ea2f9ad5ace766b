"""The site's source is the whole repository, so that relative links work there and here alike."""

import inspect
from importlib.metadata import version as installed_version
from pathlib import Path

from sphinx.util.inspect import stringify_signature

project, release = "pmjoint", installed_version("pmjoint")
copyright = "the pmjoint developers"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]

root_doc = "docs/index"
include_patterns = ["*.md", "docs/**", "examples/*.ipynb", "pmjoint/datasets/CREDITS.md"]
exclude_patterns = ["docs/templates"]
templates_path = [str(Path(__file__).with_name("templates"))]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # `make notebooks` runs them

default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_default_options = {
    "exclude-members": "check, details, fixed_terms, level, links, n_penalised"
}
napoleon_use_rtype = False
# The other classes' methods are for pmjoint's own use.
autosummary_context = {
    "members_shown": [
        "JointData", "JointSpec", "Trajectory", "Baseline", "Association", "Simulation", "Study",
    ]
}  # fmt: skip

html_theme = "sphinx_book_theme"
html_title = "pmjoint"
html_static_path, html_css_files = ["static"], ["tables.css"]


def _fields(app, what, name, thing, options, signature, returns):
    """Sphinx would show a component's ``__new__``, which takes anything."""
    if what == "class":
        return stringify_signature(inspect.signature(thing), False, False), None


def setup(app):
    app.connect("autodoc-process-signature", _fields)
