"""The cost of temperature data, additional parameters, MUSE, the marginal MAP and delensing."""

import tempfile
from pathlib import Path

import numpy as np

import fieldlens as fl
from benchmarks.commands import run_command, write_survey
from benchmarks.problems import build_mixed_gradient_task, build_survey, build_survey_mask
from benchmarks.timing import (
    Task,
    build_reference_task,
    format_number,
    format_table,
    measure_min_seconds,
    measure_seconds,
    run_in_subprocess,
)
from fieldlens.theory import Spectra, Spectrum

PP_EDGES = np.geomspace(60, 2000, 21).round().tolist()
EE_EDGES = np.linspace(300, 3000, 21).round().tolist()


def simulate_survey_posterior(survey: fl.Survey, parameter_names: list[str]) -> fl.Posterior:
    """Return the posterior of the fields and ``parameter_names``, given one simulation of every channel."""
    placeholder_data = {name: channel.space.zeros() for name, channel in survey.channels.items()}
    model = survey.posterior(placeholder_data, parameter_names)
    simulation = model.simulate(0)
    return model.with_data(**{name: simulation[name] for name in survey.channels})


def build_gradient_task(posterior: fl.Posterior) -> Task:
    """Build a task that evaluates ``posterior.gradient`` at a prior draw of the latent fields."""
    simulation = posterior.simulate(1)
    latent_fields = {name: simulation[name] for name in posterior.latents}
    return lambda: posterior.gradient(**latent_fields)


def benchmark_gradients(side: int = 256) -> str:
    mask = build_survey_mask(fl.Grid(side, 3.0))
    baseline = build_survey(mask, oversample=1)
    dust_spectra = Spectra({"EE": Spectrum([2, 9000], [1e-6, 1e-6])})
    # The survey and the sampled parameters of each row. The first row is the baseline of the ratios.
    models = {
        "P": (baseline, ["A_phi"]),
        "T": (build_survey(mask, oversample=1, sees="T"), ["A_phi"]),
        "T+P": (baseline.adding("d_T", sees="T", noise=4.1), ["A_phi"]),
        "Two frequencies and a foreground": (
            baseline.replace(foreground=dust_spectra).adding("d_90"),
            ["A_phi", "A_fg"],
        ),
        "External κ tracer": (baseline.adding("d_kappa", sees="kappa", noise=0.5), ["A_phi"]),
        "40 bandpowers": (baseline.replace(bandpowers={"PP": PP_EDGES, "EE": EE_EDGES}), ["A_PP", "A_EE"]),
        "Tensor-to-scalar ratio r": (baseline, ["A_phi", "r"]),
        "Three cosmological parameters": (baseline, ["logA", "omch2", "H0"]),
        "`oversample=1.25`": (baseline.replace(oversample=1.25), ["A_phi"]),
    }
    tasks = []
    for survey, parameter_names in models.values():
        posterior = simulate_survey_posterior(survey, parameter_names)
        tasks += [build_gradient_task(posterior), build_mixed_gradient_task(posterior, 0)]
    with fl.using_threads(1):
        reference_seconds, *task_seconds = measure_min_seconds(build_reference_task((side, side)), *tasks)

    seconds_by_model = np.reshape(task_seconds, (len(models), 2))
    rows = []
    for label, seconds in zip(models, seconds_by_model, strict=True):
        ratios = np.concatenate([seconds / reference_seconds, seconds / seconds_by_model[0]])
        rows.append([label, *map(format_number, ratios)])
    header = [
        f"Model at {side}²",
        "`gradient`, U",
        "Mixed gradient, U",
        "`gradient`, ratio to P",
        "Mixed gradient, ratio to P",
    ]
    return format_table(header, rows)


def benchmark_map_estimation(side: int = 256) -> str:
    survey = build_survey(build_survey_mask(fl.Grid(side, 3.0)), oversample=1)
    posterior = simulate_survey_posterior(survey, [])
    with fl.using_threads(1):
        map_estimate = fl.joint_map(posterior)  # also compiles the kernels and plans the FFTs
        tasks: dict[str, Task] = {
            "`joint_map`": lambda: fl.joint_map(posterior),
            "`marginal_map`": lambda: fl.marginal_map(posterior, workers=fl.Workers()),
            "`delens`": lambda: fl.delens(survey, posterior.known_values["d"], map_estimate),
        }
        (reference_seconds,) = measure_min_seconds(build_reference_task((side, side)))
        rows = [
            [label, format_number(measure_seconds(task) / reference_seconds)] for label, task in tasks.items()
        ]
    return format_table([f"Function at {side}²", "Time, U"], rows)


def benchmark_extensions() -> str:
    return f"{run_in_subprocess(benchmark_gradients)}\n{run_in_subprocess(benchmark_map_estimation)}"


def benchmark_muse(config_path: Path | None) -> str:
    """Time ``fieldlens muse`` for A_phi on ``config_path`` (default: a simulation), and for bandpowers."""
    with tempfile.TemporaryDirectory() as directory:
        config_path = config_path or write_survey(Path(directory, "amplitude"), (256, 256))
        bandpower_config_path = write_survey(Path(directory, "bandpowers"), (512, 512))
        with bandpower_config_path.open("a") as config_file:
            config_file.write(f"[bandpowers]\nPP = {PP_EDGES}\nEE = {EE_EDGES}\n")
        results = {
            "A_phi": run_command("muse", config_path),
            "40 bandpowers at 512²": run_command("muse", bandpower_config_path),
        }
    rows = [
        [
            label,
            result.summary["muse"]["rounds"],
            format_number(result.wall_seconds / 60),
            format_number(result.peak_memory_mib),
        ]
        for label, result in results.items()
    ]
    return format_table(["`fieldlens muse`", "Iterations", "Minutes", "Peak RSS, MiB"], rows)
