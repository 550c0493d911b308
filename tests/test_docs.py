"""Python snippets run, sharing their names within a page. Tables and links are right."""

import re
from pathlib import Path

import pytest
import tables
from peer_cases import peer
from rank_cases import under_torchrun

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = {
    page.name: snippets
    for page in PAGES
    if (snippets := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
# One that did could abort the process as Python ends.
NO_THREAD_OUTLIVES_THE_GROUP = """
from pathlib import Path
assert not any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))
"""


@pytest.mark.parametrize("page", SNIPPETS)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, code = {}, "\n".join(SNIPPETS[page])
    if "init_process_group" in code:
        Path("train.py").write_text(code + NO_THREAD_OUTLIVES_THE_GROUP)
        done = under_torchrun(2, "train.py")
        assert done.returncode == 0, done.stderr
        return
    for module in re.findall(r"^(?:from|import) ((?:torchfm|deepctr|fuxictr|onnx)\S*)", code, re.M):
        peer(module)
    exec(compile(code, page, "exec"), names)
    assert "fastfm" in names


def test_the_tables_are_those_of_the_published_results():
    for page, text in tables.pages().items():
        assert page.read_text() == text, "run benchmarks/refresh.py --tables"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([\w./]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / name if name else page).read_text()
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}
        assert anchor in {"", *anchors}
