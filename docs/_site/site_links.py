"""Links inline code that names a public object, such as `EarlyStopping`, to its reference page.

So the pages and the docstrings need no markup that only Sphinx can read.
"""

import functools
import re

import site_reference
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util.nodes import make_refnode

import kerastorch

_NOT_PROSE = (nodes.reference, nodes.title, addnodes.desc_signature, addnodes.pending_xref)
_ABOUT_ESTIMATORS = r"sklearn|skorch|docs/tables"  # There, `fit` is not the method of `Model`.


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-resolved", _link)
    return {"parallel_read_safe": True}


@functools.cache
def _targets() -> dict[str, str]:
    """Map each way to write a name that can mean only one object to that object's path."""
    found: dict[str, set[str]] = {}
    modules = {module.__name__: module.__name__ for module in site_reference.modules()}
    methods = [f"kerastorch.Model.{name}" for name in vars(kerastorch.Model) if name[0] != "_"]
    for path, home in {**modules, **site_reference.homes(), **{m: m for m in methods}}.items():
        parts = path.split(".")
        for start in range(len(parts)):
            found.setdefault(".".join(parts[start:]), set()).add(home)
    # A bare word in lower case is usually an argument or a string: `metrics`, `device`, `huber`.
    verbs = {"compile", "fit", "evaluate", "predict"}
    return {
        name: home
        for name, (home, *others) in ((name, list(homes)) for name, homes in found.items())
        if not others and (re.search(r"[A-Z._]", name) or name in verbs)
        if "." in name or not isinstance(vars(kerastorch.Model).get(name), property)
    }


def _link(app: Sphinx, doctree: nodes.document, page: str) -> None:
    objects = app.env.domains["py"].objects
    for code in list(doctree.findall(nodes.literal)):
        name = re.sub(r"^kt\.|\(\)$", "", code.astext())
        name = re.sub(r"^model\.", "Model.", name)
        path = _targets().get(name, "")
        if "." not in name and ".Model." in path and re.search(_ABOUT_ESTIMATORS, page):
            continue
        target, parent = objects.get(path), code.parent
        while parent is not None and not isinstance(parent, _NOT_PROSE):
            parent = parent.parent
        if target and target.docname != page and parent is None:
            link = make_refnode(app.builder, page, target.docname, target.node_id, code.deepcopy())
            code.replace_self(link)
