"""Every Python snippet in the docs runs. A page's snippets share their names."""

import re
from pathlib import Path

import pytest
from peer_cases import peer

ROOT = Path(__file__).parent.parent
SNIPPETS = {
    page.name: snippets
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (snippets := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", SNIPPETS)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, code = {}, "\n".join(SNIPPETS[page])
    for module in re.findall(r"^(?:from|import) ((?:torchfm|deepctr|fuxictr|onnx)\S*)", code, re.M):
        peer(module)
    exec(compile(code, page, "exec"), names)
    assert "fastfm" in names
