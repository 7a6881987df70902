"""Sphinx configuration for the manual. `make docs` builds it."""

import re

import streampca

project = "streampca"
release = streampca.__version__

# autodoc imports the package. A static parser would miss the lazy attributes of `streampca`, and
# the keyword parameters that are added to signatures at import time.
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# Generate GitHub's heading anchors, so that links work in the repository and on the site.
myst_heading_anchors = 3

# Docstrings put identifiers in single backticks, as Markdown does.
default_role = "literal"
autodoc_member_order = "groupwise"
# The Parameters sections give the types, and signatures with 30 annotated keywords are unreadable.
autodoc_typehints = "none"
napoleon_google_docstring = False
# The default Attributes style cannot parse an entry with several names.
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

# Typeset dashes only. Curly quotes would change the string literals in parameter descriptions.
smartquotes_action = "D"
html_theme = "furo"
html_title = f"streampca {release}"
html_show_copyright = False
html_copy_source = False


def escape_file_syntax(app, object_type, name, value, options, lines):
    """Quote FILE:NAME in the docstring `lines`, because docutils would parse it as a file URI."""
    lines[:] = [re.sub(r"(?<!`)FILE:NAME", "``FILE:NAME``", line) for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", escape_file_syntax)
