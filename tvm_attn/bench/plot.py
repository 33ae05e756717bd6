"""Draws a benchmark's report: each case's speed over its fastest peer's, a panel for each group."""

from __future__ import annotations

import importlib
import json
import statistics
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

Cases = Sequence[Mapping[str, Any]]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = {
    "float32": "#0072b2",
    "bfloat16": "#e69f00",
    "float16": "#009e73",
    "int8": "#cc79a7",
    "uint8": "#56b4e9",
}
_TICKS = (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_STYLE: Any = {
    "font.sans-serif": ["DejaVu Sans"],  # an SVG repeats this list in every label
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "tvm-attn",
}
_MUTED, _TIMES = "#555555", "\N{MULTIPLICATION SIGN}"
# In inches, so that bars are as thick in every panel.
_BAR, _GAP, _TITLE, _AXIS, _HEADER = 0.125, 0.09, 0.36, 0.32, 1.05
_COLUMN, _LABELS, _MARGIN = 5.6, 2.2, 0.2


def check(path: Path) -> None:
    """Raise now what would stop `draw` after a long run."""
    if path.suffix.lower() not in (".svg", ".png"):
        raise ValueError(f"--plot: got {str(path)!r}, expected a name that ends in .svg or .png")
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError:
        raise ValueError("--plot: needs matplotlib, which the `bench` extra installs") from None
    try:
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise ValueError(f"--plot: cannot write {str(path)!r}: {error.strerror}") from None


def redraw(path: str | Path, saved: str | Path, *more: str | Path) -> None:
    """Draw files that `tvm-attn bench --json` printed. Of a repeated case, the last counts."""
    check(Path(path))
    reports = [json.loads(Path(file).read_bytes()) for file in (saved, *more)]
    if len(machines := sorted({_machine(report) for report in reports})) > 1:
        raise ValueError(f"got reports of {' and of '.join(machines)}, expected one machine")
    cases = {(x["group"], x["case"], x["dtype"]): x for one in reports for x in one["cases"]}
    draw(Path(path), reports[0] | {"cases": list(cases.values())})


def draw(path: Path, report: Mapping[str, Any]) -> None:
    from matplotlib import style

    with style.context(["default", _STYLE]):  # whatever the user's matplotlibrc says
        metadata = {"Date": None, "Creator": None} if path.suffix.lower() == ".svg" else None
        _figure(report).savefig(path, dpi=150, facecolor="white", metadata=metadata)


def _machine(report: Mapping[str, Any]) -> str:
    count = report.get("threads")  # a GPU's report has none
    threads = f", {count} thread{'s' * (count > 1)}" if count else ""
    return f"{report['cpu']}, tier {report['tier']}{threads}"


def _figure(report: Mapping[str, Any]) -> Any:
    from matplotlib.figure import Figure

    groups = _by("group", report["cases"])
    heights = {group: _bars_height(cases) + _TITLE + _AXIS for group, cases in groups.items()}
    columns = _columns(heights)
    width = max(_COLUMN * len(columns), 7.5)
    height = _HEADER + _MARGIN + max(sum(heights[group] for group in column) for column in columns)
    figure = Figure((width, height))
    ratios = [1, *(case["ratio"] for case in report["cases"] if case["ratio"])]
    room = max(max(ratios) / min(ratios), 2) ** 0.12  # for the numbers beside the bars
    limits = min(ratios) / room**0.1, max(*ratios, 1.5) * room
    for number, column in enumerate(columns):
        top, span = height - _HEADER, width / len(columns)
        for group in column:
            top -= heights[group]
            corner = (number * span + _LABELS) / width, (top + _AXIS) / height
            size = (span - _LABELS - _MARGIN) / width, _bars_height(groups[group]) / height
            _panel(figure.add_axes((*corner, *size)), group, groups[group], limits)
    _captions(figure, report, height)
    return figure


def _by(key: str, cases: Cases) -> dict[str, Cases]:
    return {case[key]: [x for x in cases if x[key] == case[key]] for case in cases}


def _bars_height(cases: Cases) -> float:
    return _BAR * len(cases) + _GAP * (len(_by("case", cases)) + 1)


def _columns(heights: dict[str, float]) -> list[list[str]]:
    """The groups in their order, cut where two columns come out most even."""
    groups, ends = list(heights), list(accumulate(heights.values()))
    cut = 1 + min(range(len(ends)), key=lambda n: abs(2 * ends[n] - ends[-1]))
    return [column for column in (groups[:cut], groups[cut:]) if column]


def _captions(figure: Any, report: Mapping[str, Any], height: float) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    inches = figure.dpi_scale_trans
    title = "tvm-attn: speed-up over the fastest peer"
    figure.text(_MARGIN, height - 0.38, title, transform=inches, size=15, weight="bold")
    figure.text(_MARGIN, height - 0.62, _machine(report), transform=inches, size=10, color=_MUTED)
    note = "Shapes are B,H,Hkv,L,S,D. The axes are logarithmic."
    figure.text(_MARGIN, 0.12, note, transform=inches, size=8, color=_MUTED)
    dtypes = _by("dtype", report["cases"])
    keys: list[Any] = [Patch(color=_COLOURS[x], label=x) for x in _COLOURS if x in dtypes]
    keys.append(Line2D([], [], color=_MUTED, dashes=(3, 2), linewidth=1, label="geometric mean"))
    place = {"bbox_to_anchor": (_MARGIN, height - 0.78), "bbox_transform": inches}
    spacing = {"borderpad": 0, "borderaxespad": 0, "handlelength": 1.4, "columnspacing": 1.5}
    figure.legend(handles=keys, loc="upper left", ncols=6, frameon=False, **place, **spacing)


def _panel(axes: Any, group: str, cases: Cases, limits: tuple[float, float]) -> None:
    """Bars grow from 1 on a logarithmic axis, so twice as fast and twice as slow are as long."""
    axes.set(xscale="log", xlim=limits, ylim=(_bars_height(cases), 0), axisbelow=True)
    top, middles = _GAP, {}
    for name, row in _by("case", cases).items():
        middles[name] = top + _BAR * len(row) / 2
        for case in sorted(row, key=lambda x: list(_COLOURS).index(x["dtype"])):
            _bar(axes, top + _BAR / 2, case["ratio"], _COLOURS[case["dtype"]])
            top += _BAR
        top += _GAP
    ticks = [tick for tick in _TICKS if limits[0] <= tick <= limits[1]]
    ticks = ticks if len(ticks) <= 8 else ticks[ticks.index(1) % 2 :: 2]
    axes.set_xticks(ticks, [f"{tick:g}{_TIMES}" for tick in ticks], size=8, color=_MUTED)
    axes.set_yticks(list(middles.values()), list(middles), size=8.5)
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.grid(axis="x", color="#e8e8e8")
    axes.spines[:].set_visible(False)
    axes.axvline(1, color="black", linewidth=1)
    if ratios := [case["ratio"] for case in cases if case["ratio"]]:
        mean = statistics.geometric_mean(ratios)
        axes.axvline(mean, color=_MUTED, dashes=(3, 2), linewidth=1)
        group = f"{group}: {mean:.2f}{_TIMES}"
    axes.set_title(group, loc="left", size=11, weight="bold", pad=5)


def _bar(axes: Any, y: float, ratio: float | None, colour: str) -> None:
    if ratio:
        axes.barh(y, ratio - 1, 0.86 * _BAR, 1, color=colour)
    axes.annotate(
        f"{ratio:.2f}" if ratio else "no peer ran",
        (max(ratio or 1, 1), y),
        (3, -0.5),
        textcoords="offset points",
        va="center",
        size=7.5,
        bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.4},  # hides the mean's line
    )
