"""Sphinx's settings for `make docs`. The build needs no network."""

import sys
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[2])]

import kerastorch  # noqa: E402

project = "kerastorch"
release = kerastorch.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "site_links",
    "site_pages",
]

myst_heading_anchors = 4  # The same anchors as on GitHub.
default_role = "literal"  # `x` means code in a docstring, as it does in Markdown.
smartquotes_action = "D"  # Dashes only, since "auto" is a value to type.

autodoc_typehints = "none"  # An alias such as Data would be spelled out over several lines.
autodoc_inherit_docstrings = False
napoleon_numpy_docstring = False
# The usual section would show the attributes' annotations, which name private modules.
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_rtype = False
maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"
copybutton_exclude = ".gp, .go"  # Prompts and output.

html_theme = "furo"
html_title = f"kerastorch {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_search_scorer = str(Path(__file__).with_name("scorer.js"))
html_copy_source = False
html_show_copyright = False
html_domain_indices = False
