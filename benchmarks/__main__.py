"""Benchmark fieldlens against other libraries, and write tables and a plot. Run on an idle machine."""

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    commands,
    engines,
    extensions,
    neural,
    operations,
    overheads,
    quadratic,
    sampling,
    wiener,
)
from benchmarks.timing import run_in_subprocess

# Each part takes the parsed command line and returns Markdown.
PARTS: dict[str, Callable[[argparse.Namespace], str]] = {
    "operations": lambda args: operations.benchmark_operations(args.out, args.all_solves),
    "engines": lambda args: engines.benchmark_engines(),
    "wiener": lambda args: run_in_subprocess(wiener.benchmark_wiener_filter),
    "commands": lambda args: commands.benchmark_commands(),
    "overheads": lambda args: run_in_subprocess(overheads.benchmark_overheads),
    "estimators": lambda args: run_in_subprocess(quadratic.benchmark_estimators),
    "quadratic": lambda args: quadratic.benchmark_commands(args.survey),
    "extensions": lambda args: extensions.benchmark_extensions(),
    "muse": lambda args: extensions.benchmark_muse(args.survey),
    "neural": lambda args: run_in_subprocess(neural.benchmark_throughput),
    "workers": lambda args: sampling.benchmark_worker_scaling(),
    "survey": lambda args: sampling.benchmark_survey(args.survey),
    "areas": lambda args: sampling.benchmark_areas(),
    "methods": lambda args: sampling.benchmark_methods(noise_level=5.8, gibbs_step_count=1920),
    "deep-methods": lambda args: sampling.benchmark_methods(noise_level=1.0, gibbs_step_count=100),
}


def parse_arguments() -> argparse.Namespace:
    part_names = ", ".join(PARTS)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {part_names}")
    parser.add_argument(
        "--out", type=Path, default=Path("benchmark-results"), metavar="DIR", help="output directory"
    )
    parser.add_argument(
        "--survey",
        type=Path,
        metavar="analysis.toml",
        help="configuration for the parts quadratic, muse and survey (default: a simulated survey)",
    )
    parser.add_argument(
        "--all-solves",
        action="store_true",
        help="also time the Wiener filter, constrained draw and joint MAP on grids larger than 512 x 512",
    )
    args = parser.parse_args()
    unknown_parts = [part for part in args.parts if part not in PARTS]
    if unknown_parts:
        parser.error(f"PART must be one of {part_names}; got {', '.join(unknown_parts)}")
    return args


def main() -> None:
    args = parse_arguments()
    args.out.mkdir(exist_ok=True)
    for part in args.parts or PARTS:
        report = PARTS[part](args)
        (args.out / f"{part}.md").write_text(report, encoding="utf-8")
        print(f"## {part}\n\n{report}", flush=True)


if __name__ == "__main__":
    main()
