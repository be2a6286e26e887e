"""The manual's code runs, its links lead somewhere, and the errors that it quotes are real."""

import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

from tests.product import mistakes

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
SLOW = {"data.md", "fine-tuning.md", "images.md", "serving.md", "tables.md", "text.md"}


def blocks(page, language=r"\w*"):
    """Return each fenced block's language and code, with the code at its line in the page."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(r"^ *```(.*?)\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    padded = [(one[1], "\n" * text.count("\n", 0, one.start(2)) + one[2]) for one in found]
    return [block for block in padded if re.fullmatch(language, block[0])]


def write_tiny_pretrained_models():
    """`from_pretrained` prefers a local folder of the model's name, and then downloads nothing."""
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({"[PAD]": 0, "[UNK]": 1, "[END]": 2, "film": 3}, "[UNK]")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter,
        pad_token="[PAD]",
        eos_token="[END]",
        model_input_names=["input_ids", "attention_mask"],
    )
    bert = transformers.DistilBertConfig(vocab_size=4, dim=8, hidden_dim=8, n_layers=1, n_heads=1)
    gpt = transformers.GPT2Config(
        vocab_size=4, n_embd=8, n_layer=1, n_head=1, bos_token_id=2, eos_token_id=2
    )
    for name, net in {
        "distilbert/distilbert-base-uncased": transformers.DistilBertModel(bert),
        "distilbert/distilgpt2": transformers.GPT2LMHeadModel(gpt),
    }.items():
        net.save_pretrained(name)
        tokenizer.save_pretrained(name)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # torch_geometric's import.
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW))
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setitem(sys.modules, "manual", script := ModuleType("manual"))
    for _, code in blocks(page, "python"):
        if "from_pretrained" in code:
            write_tiny_pretrained_models()
        exec(compile(code, page, "exec"), vars(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_other_block_is_plain_text_or_calls_targets_that_make_has(page):
    assert {language for language, _ in blocks(page, ".*")} <= {"python", "sh", "text"}
    for _, code in blocks(page, "sh"):
        for line in code.strip().splitlines():
            command, target = line.partition("#")[0].split()
            assert command == "make"
            subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\| \[.*?\]\(docs/([\w-]+\.md)\)", readme, re.MULTILINE)
    assert sorted(listed) == [page.name for page in MANUAL]


def test_the_files_that_contributing_names_exist():
    text = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    folders = [ROOT, ROOT / "kerastorch", ROOT / "kerastorch" / "_engine", ROOT / "tests"]
    paths = re.findall(r"[` ]([\w/]+(?:/|\.py))[` ]", text)
    assert paths
    assert [path for path in paths if not any((one / path).exists() for one in folders)] == []


def quoted_errors():
    text = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    return re.findall(r'^\| "(.*?)" \|', text, re.MULTILINE)


@pytest.mark.slow
def test_each_error_that_troubleshooting_quotes_is_raised_in_those_words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    messages = [mistakes.message_of(mistake) for mistake in mistakes.ALL]
    assert len(quoted_errors()) == len(messages)
    assert [words for words in quoted_errors() if not any(words in m for m in messages)] == []
