"""The report, the recipe in the manual, and that neither uses the network."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.accelerators.__main__ import main
from tests.accelerators.support import H100, TPU, each_chip
from tests.pages import ROOT, run

GUARDED = ["--only", "skip, clip", "--devices", "1"]
# A new network namespace has no route at all, and its kernel counts each attempt to find one.
IN_A_NAMESPACE = """
import socket, sys

def attempts():
    names, values = (line.split() for line in open("/proc/net/snmp") if line.startswith("Ip:"))
    return int(values[names.index("OutNoRoutes")])

from benchmarks.accelerators.__main__ import main
main(sys.argv[1:])
assert attempts() == 0, "the compilers tried to reach the network"
with socket.create_server(("", 0)) as own:
    socket.socket().connect_ex(("127.0.0.1", own.getsockname()[1]))
assert attempts() == 1, "attempts go uncounted"
"""


@pytest.mark.parametrize(("chip", "by_optax"), [(H100, 32), (TPU, 47)])
def test_the_report(chip, by_optax, tmp_path, capsys):
    main([*GUARDED, "--chip", chip, "--json", str(tmp_path / "counts.json")])
    assert "not times" in capsys.readouterr().out
    rows = json.loads((tmp_path / "counts.json").read_text())["counts"]
    assert [(row["chip"], row["library"], round(row["moved"])) for row in rows] == [
        (chip, "ours", 32),
        (chip, "optax", by_optax),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--only", "nothing"], "no step matches"),
        (["--only", "("], "not a regular expression"),
        (["--only", "shard=", "--devices", "1"], "on those devices"),
        (["--json", "absent/counts.json"], "a folder that exists"),
    ],
)
def test_bad_flags(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(flags)
    assert message in capsys.readouterr().err


@each_chip
def test_no_metadata_server_is_asked(chip):
    """The child inherits no variable, so the package alone must switch the query off."""
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", IN_A_NAMESPACE]
    env = {"PATH": os.environ["PATH"]}
    subprocess.run([*command, *GUARDED, "--chip", chip], cwd=ROOT, env=env, check=True)


def test_will_it_fit(monkeypatch):
    monkeypatch.chdir(ROOT)
    page = run(ROOT / "docs/accelerators.md")
    floor = 16 * 48 * 8192**2  # Weights, gradients and two moments, all in float32.
    assert floor < page.on_one < 1.2 * floor
    assert floor / 8 < page.on_eight < 1.3 * floor / 8
    assert f"{page.on_one / 1e9:.0f} and {page.on_eight / 1e9:.1f}" == "59 and 7.9"
