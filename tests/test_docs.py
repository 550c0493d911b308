"""Every Python snippet in the docs runs. A page's snippets share their names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SNIPPETS = {
    page.name: snippets
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (snippets := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", SNIPPETS)
def test_snippets_run(page):
    names = {}
    exec(compile("\n".join(SNIPPETS[page]), page, "exec"), names)
    assert "fastfm" in names
