"""The learning-rate sweep runs, and finds that the middle rate is best."""

import re

import sweep


def test_sweep(tmp_path, monkeypatch, capsys):
    png = tmp_path / "sweep.png"
    monkeypatch.setattr("sys.argv", ["sweep", "--rates=3", "--steps=50", f"--plot={png}"])
    sweep.main()
    low, middle, high = map(float, re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out))
    assert middle > max(low, high, 75)
    assert png.read_bytes().startswith(b"\x89PNG")
