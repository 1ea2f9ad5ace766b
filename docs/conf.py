"""The site's source is the whole repository, so that relative links work there and here alike."""

from importlib.metadata import version as installed_version

project, release = "pmjoint", installed_version("pmjoint")
copyright = "the pmjoint developers"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]

root_doc = "docs/index"
include_patterns = ["*.md", "docs/**", "examples/*.ipynb", "pmjoint/datasets/CREDITS.md"]
exclude_patterns = ["docs/templates"]
templates_path = ["templates"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # `make notebooks` runs them

default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_rtype = False
# The other classes' methods are for pmjoint's own use.
autosummary_context = {
    "members_shown": [
        "JointData", "JointSpec", "Trajectory", "Baseline", "Association", "Simulation", "Study",
    ]
}  # fmt: skip

html_theme = "sphinx_book_theme"
html_title = "pmjoint"
