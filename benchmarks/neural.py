"""Throughput of network training and simulation, and ablation studies: ``python -m benchmarks.neural``."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fieldlens as fl
from benchmarks.timing import format_number, format_table, measure_min_seconds
from fieldlens import neural
from fieldlens.neural import Evaluation, Recipe, SimulationDataset, Training
from fieldlens.neural.data.datasets import ExampleBuilder
from fieldlens.neural.data.preprocessing import Preprocessor
from fieldlens.neural.settings import DEVICES, NETWORKS, SIZES

SIMULATION_COUNT = 50
CHUNK_SIZE = 10
DEFAULT_STEP_COUNT = 1000
# The arguments of ``Training`` that each ablation overrides.
ABLATIONS: dict[str, dict[str, Any]] = {
    "resunet": {},
    "quadratic": {"quadratic": True},
    "unwhitened": {"whiten": False},
    "few-skies": {},
    "symmetries": {"symmetries": True},
    "gan": {"network": "gan"},
    "no-fourier": {"network": "gan", "fourier_weight": 0.0},
    "gan-quadratic": {"network": "gan", "quadratic": True},
}
# Data augmentation cannot help if every step uses new simulations, so these use a fixed training set.
FIXED_TRAINING_SET_ABLATIONS = ("few-skies", "symmetries")


def build_training_examples(builder: ExampleBuilder) -> list[np.ndarray]:
    return [
        builder("training", start, start + CHUNK_SIZE) for start in range(0, SIMULATION_COUNT, CHUNK_SIZE)
    ]


def benchmark_throughput(size: str = "small", device: str = "auto") -> str:
    """Compare the time to generate one simulation on one core with the training time per simulation."""
    recipe = Recipe.paper()
    preprocessors = {
        "unwhitened": Preprocessor(recipe, whiten=False, quadratic=False),
        "whitened": Preprocessor(recipe, whiten=True, quadratic=False),
        "whitened, with QE": Preprocessor(recipe, whiten=True, quadratic=True),
    }
    tasks = {
        f"Simulation, {label}, one core": partial(
            build_training_examples, ExampleBuilder(SimulationDataset(recipe), preprocessor)
        )
        for label, preprocessor in preprocessors.items()
    }
    with fl.using_threads(1):
        simulation_seconds = measure_min_seconds(*tasks.values(), repeat_count=3) / SIMULATION_COUNT
    seconds_per_simulation = dict(zip(tasks, simulation_seconds, strict=True))
    for network, network_name in NETWORKS.items():
        training = Training(network, size, minutes=0.1, maps=200, validation=1)
        record = neural.train(recipe, training, device=device, progress=False).training_record
        label = f"Training, {size} {network_name}, {record['device']}"
        seconds_per_simulation[label] = record["seconds"] / record["skies"]
    rows = [
        [label, format_number(1 / seconds), format_number(seconds / simulation_seconds[0])]
        for label, seconds in seconds_per_simulation.items()
    ]
    return format_table(["", "Simulations per second", "Time relative to unwhitened simulation"], rows)


def run_ablation(name: str, recipe: Recipe, args: argparse.Namespace) -> list[list[object]]:
    """Train and evaluate the ablation ``name``, and return its table rows."""
    training = Training(
        size=args.size,
        steps=args.steps,
        minutes=args.minutes,
        batch=args.batch,
        validation=args.validation,
        seed=args.seed,
        maps=args.training_set_size if name in FIXED_TRAINING_SET_ABLATIONS else None,
        **ABLATIONS[name],
    )
    model = neural.train(recipe, training, device=args.device, progress=False)

    def evaluate_model(label: str, average_over_symmetries: bool) -> list[object]:
        evaluation = Evaluation(args.test_maps, 0, 0, average=average_over_symmetries)
        scores = neural.compare({name: model}, evaluation, progress=False).scores[name]
        correlation_error = np.std(scores.correlations) / np.sqrt(args.test_maps)
        metrics = scores.summary()
        return [
            label,
            model.training_record["steps"],
            f"{metrics['correlation']:.3f} ± {correlation_error:.3f}",
            f"{metrics['squared_error']:.3f}",
            f"{metrics['signal_to_noise']:.1f}",
            f"{metrics['spectrum_error']:.0%}",
        ]

    rows = [evaluate_model(name, average_over_symmetries=False)]
    if name == "resunet":
        rows.append(evaluate_model(f"{name}, averaged over symmetries", average_over_symmetries=True))
    return rows


def benchmark_ablations(args: argparse.Namespace) -> str:
    recipe = Recipe.paper(args.noise, args.side)
    rows = []
    for name in args.only or ABLATIONS:
        ablation_rows = run_ablation(name, recipe, args)
        print(*ablation_rows, sep="\n", flush=True)  # preserves partial results if the run is interrupted
        rows += ablation_rows
    return format_table(["", "Steps", "Correlation", "Squared error", "S/N", "Spectrum error"], rows)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.neural", description=__doc__)
    parser.add_argument("part", choices=("speed", "ablations"))
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--device", choices=DEVICES, default="auto")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), metavar="DIR")
    parser.add_argument("--only", nargs="+", choices=ABLATIONS, help="ablations to run (default: all)")
    training_length = parser.add_mutually_exclusive_group()
    training_length.add_argument("--minutes", type=float, help="training time per ablation")
    training_length.add_argument(
        "--steps", type=int, help=f"training steps per ablation (default: {DEFAULT_STEP_COUNT})"
    )
    parser.add_argument(
        "--few",
        type=int,
        default=100,
        dest="training_set_size",
        metavar="N",
        help="training set size of the ablations few-skies and symmetries (default: 100)",
    )
    parser.add_argument("--noise", type=float, default=2.0, help="noise level of T in uK arcmin (default: 2)")
    parser.add_argument("--side", type=int, default=128)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--validation", type=int, default=16)
    parser.add_argument("--test-maps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not args.steps:
        args.steps = None if args.minutes else DEFAULT_STEP_COUNT
    return args


def main() -> None:
    args = parse_arguments()
    if args.part == "speed":
        report = benchmark_throughput(args.size, args.device)
    else:
        report = benchmark_ablations(args)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"neural-{args.part}.md").write_text(report, encoding="utf-8")
    print(report)


if __name__ == "__main__":
    main()
