"""Every Python snippet in the docs runs. A page's snippets share their names."""

import re
from pathlib import Path

import pytest
from peer_cases import peer
from rank_cases import under_torchrun

ROOT = Path(__file__).parent.parent
SNIPPETS = {
    page.name: snippets
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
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
