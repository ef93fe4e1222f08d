"""The benchmark's command line, its table, its JSON file and its figure."""

import argparse
import json
import math
import platform
import warnings
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax

import jaxreg as jr
from benchmarks.analyses import ANALYSES
from benchmarks.first_call import report_first_calls
from benchmarks.harness import Timing, Workload, measure_case
from jaxreg.report.benchmark import format_duration
from jaxreg.report.canvas import import_pyplot
from jaxreg.runtime.hardware import get_worker_count

_ROW_FORMAT = "{:<46} {:>8} {:>9} {:>9} {:>7} {:>6} {:>6} {:>10}  {}"
_HEADINGS = ("First", "Warm", "Peer", "Ratio", "Floor", "Target", "Break-even", "Fastest peer")
_SUMMARY_ROW_COUNT = 10


def run_benchmarks(
    workloads: list[Workload], description: str | None, has_analyses: bool = False
) -> int:
    """Run what the command line asks for. The exit status is 1 if a floor is missed."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "only", nargs="*", help="run the workloads whose names start with one of these"
    )
    parser.add_argument("--quick", action="store_true", help="only the headline workloads")
    parser.add_argument(
        "--rounds", type=int, default=5, help="timings of which the median is shown"
    )
    parser.add_argument("--json", type=Path, help="write the results to this file")
    parser.add_argument("--figure", type=Path, help="draw the headline ratios in this file")
    options = parser.parse_args()
    # NLSQ sets up a disk cache when imported, which would speed up later first calls.
    jax.config.update("jax_enable_compilation_cache", False)
    warnings.simplefilter("ignore", jr.FitWarning)  # some replicates end on a boundary
    prefixes = tuple(part.lower() for part in options.only or [""])
    selected = [
        workload
        for workload in workloads
        if workload.name.lower().startswith(prefixes) and (workload.target or not options.quick)
    ]
    if not selected:
        parser.error("no workload has such a name")
    if has_analyses and not options.only:
        report_first_calls(ANALYSES, min(options.rounds, 3), None)
    results = Results()
    for workload in selected:
        results.add(workload, measure_case(workload.case(), options.rounds))
        if options.json:
            results.write(options.json)
    if options.figure:
        results.draw(options.figure)
    return results.print_summary()


class Results:
    """The table of timings, whose lines are printed as they are added."""

    def __init__(self) -> None:
        self._lines: list[dict[str, Any]] = []
        self._environment = {
            "jax": jax.__version__,
            "python": platform.python_version(),
            "device": jax.devices()[0].device_kind,
            "cores": get_worker_count(),
        }
        print("jax {jax} on {device}, Python {python}.".format(**self._environment))
        cores = self._environment["cores"]
        print(f"jaxreg uses all {cores} cores; a peer's loop uses one. Times are per fit.\n")
        print(_ROW_FORMAT.format("Workload", *_HEADINGS))

    def add(self, workload: Workload, timing: Timing) -> None:
        line = {"name": workload.name, "floor": workload.floor, "target": workload.target}
        line |= timing._asdict() | {"ratio": timing.ratio}
        line["break_even"] = timing.break_even if math.isfinite(timing.break_even) else None
        self._lines.append(line)
        print(_format_line(line), flush=True)

    def print_summary(self) -> int:
        ranked = sorted(self._lines, key=lambda line: line["ratio"] / line["floor"])
        if len(ranked) > _SUMMARY_ROW_COUNT:
            print(
                "\nNearest to their floors:",
                *map(_format_line, ranked[:_SUMMARY_ROW_COUNT]),
                sep="\n",
            )
        return int(ranked[0]["ratio"] < ranked[0]["floor"])

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(self._environment | {"workloads": self._lines}, indent=1))

    def draw(self, path: Path) -> None:
        lines = sorted((line for line in self._lines if line["target"]), key=itemgetter("ratio"))
        figure, ax = import_pyplot().subplots(
            figsize=(8, 1 + 0.34 * len(lines)), layout="constrained"
        )
        bars = ax.barh(
            [line["name"] for line in lines],
            [line["ratio"] - 1 for line in lines],
            left=1,
            color=["#2a6f97" if line["ratio"] >= 1 else "#b5543c" for line in lines],
        )
        for bar, line in zip(bars, lines, strict=True):
            peer = line["peer"].partition(",")[0]
            label = f" {line['ratio']:.{2 if line['ratio'] < 10 else 3}g}× {peer}"
            ax.text(max(line["ratio"], 1), bar.get_center()[1], label, va="center", size=9)
        ax.axvline(1, color="black", linewidth=0.8)
        ax.set(xscale="log", xlim=(min(0.4, lines[0]["ratio"] / 1.3), 20 * lines[-1]["ratio"]))
        ax.set_xticks([1, 10, 100], ["1×", "10×", "100×"])
        ax.set_xlabel(f"Speed relative to the fastest peer, on {self._environment['cores']} cores")
        ax.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _format_line(line: dict[str, Any]) -> str:
    return _ROW_FORMAT.format(
        line["name"],
        *(format_duration(line[name]) for name in ("first", "warm", "peer_time")),
        *(f"{line[name]:.3g}x" if line[name] else "" for name in ("ratio", "floor", "target")),
        f"{line['break_even']:,.0f}" if line["break_even"] else "never",
        line["peer"] + "  BELOW THE FLOOR" * (line["ratio"] < line["floor"]),
    )
