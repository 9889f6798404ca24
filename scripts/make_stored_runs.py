"""Write an archive of small runs of every command, which the compatibility tests open and resume.

The script uses the names of commit 275926e, whose formats it records. Put that commit on the module path:

    PYTHONPATH=CHECKOUT_OF_275926e python scripts/make_stored_runs.py tests/fixtures/runs-275926e.tar.xz

The reports have no images and the warm-up is short. Every other file is as that release writes it.
"""

import contextlib
import itertools
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import fieldlens as fl
from fieldlens.cli import main
from fieldlens.neural import Recipe
from fieldlens.pipeline import load_analysis

WARMUP_ITERATION_COUNT = 12
TASK_COUNT_BEFORE_INTERRUPT = 13
GRID_OPTIONS = "--shape 16 18 --pixel 12"
SAMPLING_OPTIONS = "--chains 2 --steps 6 --thin 3"
# The arguments of each command, by the name of its output directory.
COMMAND_ARGUMENTS = {
    "survey": f"simulate {GRID_OPTIONS}",
    "survey-temperature": f"simulate {GRID_OPTIONS} --temperature",
    "sample": f"sample survey/analysis.toml {SAMPLING_OPTIONS}",
    "sample-knee": "sample survey/knee.toml --chains 1 --steps 4 --thin 0",
    "sample-temperature": "sample survey-temperature/analysis.toml --chains 1 --steps 4 --thin 0",
    "map": "map survey/analysis.toml --simulations 4",
    "map-joint": "map survey/analysis.toml --joint",
    "muse": "muse survey/analysis.toml --simulations 16",
    "qe": "qe survey/analysis.toml --simulations 60 --bins 100 300 600",
    "validate": "validate survey/analysis.toml --simulations 2 --steps 8",
    "forecast": "forecast --noise 4 --ell-max 2000 --area 10 --simulations 2",
    "report": "report sample muse qe",
    "neural-simulate": "neural simulate --side 32 --counts 1 1 1",
    "neural-train": "neural train resunet --side 32 --steps 3 --width 1 --validation 2",
}


def run_command(arguments: str, output_directory: str, expected_status: int = 0) -> None:
    status = main([*arguments.split(), "--out", output_directory, "--quiet"])
    if status != expected_status:
        raise SystemExit(f"fieldlens {arguments}: exit status {status}, expected {expected_status}")


def write_knee_config() -> None:
    config_text = Path("survey/analysis.toml").read_text()
    Path("survey/knee.toml").write_text(config_text.replace("[data]\n", "[data]\nell_knee = 400.0\n"))


def write_interrupted_run() -> None:
    from fieldlens.inference import records  # a module of commit 275926e

    original_advance = records.advance
    task_indices = itertools.count()

    def advance_until_interrupt(*arguments: object) -> object:
        if next(task_indices) == TASK_COUNT_BEFORE_INTERRUPT:
            raise KeyboardInterrupt
        return original_advance(*arguments)

    with mock.patch.multiple(records, advance=advance_until_interrupt, SECONDS_PER_TASK=0.0):
        run_command(COMMAND_ARGUMENTS["sample"], "sample-interrupted", expected_status=130)


def write_library_run() -> None:
    posterior = load_analysis("survey/analysis.toml").posterior
    chain = fl.sample(posterior, chains=1, steps=4, seed=3, thin=2, out="library-sample", progress=False)
    fl.write_chain("library-chain.zarr", chain)


def write_neural_prediction() -> None:
    fl.write_map("neural-input.fits", Recipe.paper(2, 32).simulate("test", 0).observed)
    main(["neural", "predict", "neural-train", "neural-input.fits", "--out", "neural-prediction.fits"])


def remove_metadata(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_archive(archive_path: Path) -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        fl.using_threads(1),
        mock.patch("fieldlens.pipeline.report.Section.png", ""),
        mock.patch("fieldlens.inference.samplers.JointSampler.default_warmup", WARMUP_ITERATION_COUNT),
        mock.patch("fieldlens.neural.training._SKIES_FOR_SCALES", 50),
    ):
        for output_directory, arguments in COMMAND_ARGUMENTS.items():
            run_command(arguments, output_directory)
            if output_directory == "survey":
                write_knee_config()
        write_interrupted_run()
        write_library_run()
        write_neural_prediction()
        with tarfile.open(archive_path, "w:xz", preset=9) as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=remove_metadata)


if __name__ == "__main__":
    write_archive(Path(sys.argv[1]).resolve())
