"""Sphinx's settings. The source folder is the repository, so Markdown's own links all resolve."""

import shutil
from pathlib import Path

import sklearn_deepkernel

project = "sklearn-deepkernel"
release = sklearn_deepkernel.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]

default_role = "literal"
smartquotes = False  # "auto" must stay as users type it.
myst_heading_anchors = 4
autodoc_typehints = "none"
autosummary_generate = False
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "pydata_sphinx_theme"
html_title = project
html_extra_path = ["index.html"]
html_show_copyright = html_show_sourcelink = False
html_sidebars = {"README": [], "CHANGELOG": [], "CONTRIBUTING": []}

GENERATED = Path(__file__).parent / "generated"
NAMES = [name for name in sklearn_deepkernel.__all__ if not name.startswith("_")]
CONTENTS = """
```{toctree}
:hidden:

docs/generated/manual
docs/generated/reference
CHANGELOG
CONTRIBUTING
```
"""


def write_page(name, title, *lines):
    (GENERATED / f"{name}.rst").write_text("\n".join([title, "=" * len(title), "", *lines, ""]))


def write_pages(app):
    """List the manual's pages in the README's order, and give each public name a page."""
    shutil.rmtree(GENERATED, ignore_errors=True)
    GENERATED.mkdir()
    readme = Path(app.srcdir, "README.md").read_text(encoding="utf-8")
    pages = sorted(GENERATED.parent.glob("*.md"), key=lambda page: readme.rfind(page.name))
    entries = (f"   ../{page.stem}" for page in pages)
    write_page("manual", "Manual", ".. toctree::", "   :maxdepth: 2", "", *entries)

    module = ".. currentmodule:: sklearn_deepkernel"
    table = [".. autosummary::", "   :toctree:", "   :nosignatures:", ""]
    write_page("reference", "API reference", module, "", *table, *(f"   {n}" for n in NAMES))
    for name in NAMES:
        if isinstance(getattr(sklearn_deepkernel, name), type):
            body = [f".. autoclass:: {name}", "   :members:", "   :inherited-members: Callback"]
        else:
            body = [f".. autofunction:: {name}"]
        write_page(f"sklearn_deepkernel.{name}", name, module, "", *body)


def add_contents(app, page, source):
    if page == root_doc:
        source[0] += CONTENTS


def is_routing_method(app, what, name, member, skip, options):
    return skip or name == "get_metadata_routing" or name.endswith("_request")


def unlink_scikit_learns_labels(app, environment, node, text):
    """Inherited docstrings refer to scikit-learn's manual, whose index would need a download."""
    is_label = node.get("refdomain") == "std" and node["reftype"] in ("ref", "term")
    return text if is_label and "docstring of sklearn." in (node.source or "") else None


def setup(app):
    app.connect("builder-inited", write_pages)
    app.connect("source-read", add_contents)
    app.connect("autodoc-skip-member", is_routing_method)
    app.connect("missing-reference", unlink_scikit_learns_labels)
