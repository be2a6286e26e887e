import inspect
import re
from pathlib import Path

import pytest

import kerastorch as kt
import kerastorch.sklearn
import kerastorch.vision

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return list(re.finditer(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # torch 2.9's own loader.
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # torch_geometric's import.
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {"__name__": "manual"}
    for block in blocks(page):
        padding = "\n" * page.read_text().count("\n", 0, block.start(1))
        exec(compile(padding + block[1], page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}


def test_the_reference_has_every_public_name_and_every_argument_of_model():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    packages = (kt, kt.callbacks, kt.losses, kt.metrics, kt.schedules, kt.sklearn, kt.vision)
    names = {name for package in (*packages, kt.preprocessing) for name in package.__all__}
    for name, member in vars(kt.Model).items():
        if not name.startswith("_"):
            names.add(name)
            names.update(inspect.signature(member).parameters if inspect.isfunction(member) else ())
    assert names - words == {"self"}
