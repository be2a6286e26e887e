"""Gathers the site's sources: the repository's Markdown, the examples and the reference.

The files keep their places relative to each other, so one link works on the site and in the
repository. The README is the first page, and its tables of pages are the sidebar.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

import site_reference
from sphinx.application import Sphinx

ROOT = Path(__file__).parents[2]


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("builder-inited", _gather)
    app.connect("autodoc-process-docstring", site_reference.convert_markdown, priority=400)
    return {"parallel_read_safe": True}


def _gather(app: Sphinx) -> None:
    wanted = {app.srcdir / name: content for name, content in _sources()}
    for path in app.srcdir.rglob("*"):
        if path.is_file() and path not in wanted:
            path.unlink()
    for path, content in wanted.items():
        content = content.encode() if isinstance(content, str) else content
        if not path.exists() or path.read_bytes() != content:  # Or Sphinx would read it again.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def _sources() -> Iterator[tuple[str, str | bytes]]:
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        name, text = path.relative_to(ROOT).as_posix(), path.read_text(encoding="utf-8")
        if name == "README.md":
            name, text = "index.md", text + _sidebar(text)
        elif name == "docs/reference.md":
            text += _toctree([f"/reference/{one.__name__}" for one in site_reference.modules()])
        text = re.sub(r"\]\(((?:\.\./)?)README\.md", r"](\1index.md", text)
        text = re.sub(r"\]\(((?:\.\./)?examples/\w+)\.py\)", r"](\1.md)", text)
        yield name, re.sub(r"\]\(((?:\.\./)?examples)/?\)", r"](\1/index.md)", text)
    for path in [ROOT / "LICENSE", *ROOT.glob("docs/img/*"), *ROOT.glob("examples/*.ipynb")]:
        yield path.relative_to(ROOT).as_posix(), path.read_bytes()
    yield from _examples()
    yield from site_reference.pages()


def _sidebar(readme: str) -> str:
    trees = []
    for section in re.split(r"^#+ ", readme, flags=re.MULTILINE):
        if rows := re.findall(r"^\| \[(.+?)\]\(([\w/.-]+)\) \|", section, re.MULTILINE):
            pages = [
                f"{title} <{re.sub('^examples$', 'examples/index', to)}>" for title, to in rows
            ]
            trees.append(_toctree(pages, ":hidden:", f":caption: {section.splitlines()[0]}"))
    return "".join(trees)


def _toctree(pages: list[str], *options: str) -> str:
    return "\n".join(["\n```{toctree}", ":maxdepth: 1", *options, "", *pages, "```\n"])


def _examples() -> Iterator[tuple[str, str]]:
    scripts = sorted(ROOT.glob("examples/*.py"))
    index = ["# Examples\n", "These scripts are in the repository's `examples` folder.\n"]
    index += ["| Script | What it does |", "|---|---|"]
    for path in scripts:
        code = path.read_text(encoding="utf-8")
        summary = (ast.get_docstring(ast.parse(code)) or "").partition("\n\n")[0]
        index.append(f"| [{path.name}]({path.stem}.md) | {' '.join(summary.split())} |")
        yield f"examples/{path.stem}.md", f"# {path.name}\n\n````python\n{code}````\n"
    yield "examples/index.md", "\n".join(index) + _toctree([p.stem for p in scripts], ":hidden:")
