"""Every `fastfm` command in the docs runs, on small files of the names that it gives."""

import lzma
import re
import shlex
from pathlib import Path

import pytest
from data_cases import clicks, write

from fastfm import cli as command_line

ROOT = Path(__file__).parents[2]
COMMAND = re.compile(r"^(?:torchrun .*)?fastfm ([a-z]+ [^#>\n]*)", re.MULTILINE)
COMMANDS = {
    page.name: commands
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (commands := COMMAND.findall(page.read_text()))
}


def make_file(path):
    table = clicks(200)
    if path.name.endswith(".libfm.xz"):
        lines = (f"{row['click']} {row['site']}:1 {4 + row['id'] % 8}:1\n" for row in table)
        write(path, lzma.compress("".join(lines).encode()))
    elif path.suffix == ".csv":
        write(path, [row | {"timestamp": row["id"], "cost": 1 + row["id"] % 3} for row in table])


@pytest.mark.parametrize("page", COMMANDS)
def test_commands_run(cli, monkeypatch, page):
    # tests/test_bench.py times cases; these would take minutes.
    monkeypatch.setattr(command_line, "run_suite", lambda cases, *_, **options: print(cases))
    for command in map(shlex.split, COMMANDS[page]):
        for word in command:
            make_file(Path(word))
        brief = ["--epochs=2"] * (command[0] in ("train", "compare"))
        assert cli.run(*command, *brief)
