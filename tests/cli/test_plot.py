"""`bench --plot`, on made-up results."""

import json
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from tvm_attn.bench import plot, race
from tvm_attn.cli import bench
from tvm_attn.cli.main import main

TIMES = "\N{MULTIPLICATION SIGN}"


@pytest.fixture
def runs(monkeypatch):
    """Replaces the measurements, and lists the benchmarks that were started."""
    started = []

    def run(chosen, *_):
        started.append(chosen)
        ratios = {"float32": 0.5, "bfloat16": 8.0}
        return [race.Result(x.group, x.name, x.stored, ratio=ratios.get(x.stored)) for x in chosen]

    monkeypatch.setattr(race, "run", run)
    monkeypatch.setattr(bench, "Limits", lambda *_: SimpleNamespace(peaks={}, bandwidth=1e9))
    return started


def texts(path):
    return [x.text for x in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def saved(path, group, ratio, **machine):
    case = {"group": group, "case": "1,2,3", "dtype": "float16", "ratio": ratio}
    path.write_text(json.dumps({"cpu": "Chip", "tier": "avx2", "cases": [case]} | machine))
    return path


def test_a_run_is_drawn_and_its_json_gives_the_same_file(runs, tmp_path, capsys):
    first, again, results = tmp_path / "first.svg", tmp_path / "again.svg", tmp_path / "run.json"
    assert main(["bench", "--group", "prefill", "decode", "--json", "--plot", str(first)]) == 0
    results.write_text(capsys.readouterr().out)
    report, shown = json.loads(results.read_text()), texts(first)
    assert {f"prefill: 2.00{TIMES}", f"decode: 2.00{TIMES}", "int8", "no peer ran"} < set(shown)
    assert shown.count("0.50") == shown.count("8.00") == 19
    assert {case["case"] for case in report["cases"]} < set(shown)
    assert any(f"{report['cpu']}, tier {report['tier']}, {report['threads']} " in x for x in shown)
    plot.redraw(again, results)
    assert first.read_bytes() == again.read_bytes() and b"dc:date" not in first.read_bytes()


def test_a_png_is_white_behind(tmp_path):
    from matplotlib import image, rc_context

    with rc_context({"savefig.transparent": True, "figure.facecolor": "black"}):
        plot.redraw(tmp_path / "a.PNG", saved(tmp_path / "a.json", "decode", None))
    assert (image.imread(tmp_path / "a.PNG")[0, 0] == 1).all()


def test_reports_of_one_machine_join(tmp_path):
    picture, runs = tmp_path / "a.svg", [("decode", 9), ("flex", 3), ("decode", 2)]
    files = [saved(tmp_path / f"{n}.json", *run) for n, run in enumerate(runs)]
    plot.redraw(picture, *files)
    assert {f"decode: 2.00{TIMES}", f"flex: 3.00{TIMES}", "Chip, tier avx2"} < set(texts(picture))
    with pytest.raises(ValueError, match="expected one machine"):
        plot.redraw(picture, *files, saved(tmp_path / "other.json", "flex", 1, threads=4))


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("a.pdf", r".svg or .png"),
        ("a", r".svg or .png"),
        ("absent/a.svg", "cannot write"),
        ("folder.svg", "cannot write"),
    ],
)
def test_a_bad_file_is_refused_before_the_run(runs, tmp_path, capsys, name, why):
    (tmp_path / "folder.svg").mkdir()
    assert main(["bench", "--plot", str(tmp_path / name)]) == 1
    assert why in capsys.readouterr().err and not runs


def test_a_missing_matplotlib_is_reported_before_the_run(runs, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["bench", "--plot", str(tmp_path / "a.svg")]) == 1
    assert "needs matplotlib" in capsys.readouterr().err and not runs


def test_a_failed_run_leaves_the_folder_as_it_was(tmp_path):
    (tmp_path / "old.svg").write_text("kept")
    for name in ("old.svg", "new.svg"):
        assert main(["bench", "--case", "nothing", "--plot", str(tmp_path / name)]) == 1
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]


def test_the_command_does_not_import_matplotlib():
    code = "import sys, tvm_attn.cli.main; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
