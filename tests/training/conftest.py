import json

import pytest

from fastfm.cli import main


class Commands:
    """Runs the command line in this process. `log` is the last standard error."""

    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *arguments, status=0):
        assert main([*map(str, arguments)]) == status, self.capsys.readouterr().err
        out, self.log = self.capsys.readouterr()
        return out

    def train(self, *arguments):
        return json.loads(self.run("train", "--json", "--device", "cpu", *arguments))

    def evaluate(self, *arguments):
        return json.loads(self.run("evaluate", "--json", *arguments))

    def predict(self, *arguments):
        return [float(line) for line in self.run("predict", *arguments).splitlines()]

    def refusal(self, *arguments):
        assert not self.run(*arguments, status=1)
        return self.log.splitlines()[-1]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Commands(capsys)
