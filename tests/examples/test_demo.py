import re

from examples import digits


def test_the_demo_learns_and_agrees_with_jax(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["digits.py", "--epochs", "15"])
    assert digits.main() == 0
    printed = capsys.readouterr().out
    assert float(re.search(r"test accuracy\s+([\d.]+)%", printed)[1]) > 95
    assert float(re.search(r"weights: (\S+) after", printed)[1]) < 1e-5
