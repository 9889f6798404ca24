"""The flags of every command, which users' scripts depend on."""

import json
import subprocess
import sys

import numpy as np
import pytest

import fieldlens as fl
from fieldlens import pipeline
from fieldlens.cli import generate_command_reference, main
from fieldlens.cli.parser import build_parser
from fieldlens.neural import Evaluation, Training
from fieldlens.pipeline.commands.registry import load_commands

RUN = "--out --quiet"
CLUSTER = f"{RUN} --scheduler --mpi --seed"
ESTIMATOR = f"CONFIG {CLUSTER} --backend --no-check"
SAMPLER = "--chains --ess --steps --method"
TRAINING = (
    "--size --minutes --steps --maps --validation --batch --whiten --no-whiten --symmetries --quadratic"
)
TUNING = "--width --rate --discriminator-rate --dropout --fourier-weight"
EVALUATION = "--average --test-maps --robustness-maps --optimal-maps --draws"
EXPECTED_ARGUMENTS = {
    "init": "MAPS --out",
    "check": "CONFIG",
    "demo": f"{CLUSTER} --backend {SAMPLER} --thin",
    "sample": f"{ESTIMATOR} {SAMPLER} --thin",
    "map": f"{ESTIMATOR} --simulations --joint",
    "muse": f"{ESTIMATOR} --simulations --tolerance --more-maps",
    "qe": f"{ESTIMATOR} --simulations --pairs --bins --systematics --more-maps",
    "forecast": f"{CLUSTER} --preset --noise --ell-max --beam --temperature --area --simulations",
    "report": f"RUNS {RUN}",
    "simulate": f"CONFIG {RUN} --seed --set --shape --pixel --noise --temperature --systematics",
    "validate": f"CONFIG {CLUSTER} --backend {SAMPLER} --simulations --real-noise --surveys",
    "neural simulate": f"{RUN} --config --seed --noise --side --counts",
    "neural train": f"NETWORK {RUN} --config --seed --device --data --noise --side {TRAINING} {TUNING}",
    "neural predict": "MODEL MAPS --config --device --average --out --overwrite --unchecked",
    "neural evaluate": f"MODELS {RUN} --config --seed --device --data {EVALUATION}",
    "neural reproduce": f"{RUN} --config --seed --device --side --noise {TRAINING} {EVALUATION}",
}


@pytest.fixture(scope="module")
def parser():
    return build_parser()


def parse_arguments(parser, line):
    _, bound_arguments, _ = parser.parse_args(line.split())
    bound_arguments.apply_defaults()
    return bound_arguments.arguments


def test_every_command_has_exactly_the_released_arguments_each_with_help(parser):
    assert list(load_commands()) == list(EXPECTED_ARGUMENTS)
    for name, expected in EXPECTED_ARGUMENTS.items():
        _, parsers, _ = parser.parse_commands(name)
        with parser.app_stack(parsers):
            collection = parsers[-1].assemble_argument_collection(parse_docstring=True)
        arguments = [argument for argument in collection if argument.parse and not argument.children]
        actual_names = [flag for argument in arguments for flag in argument.names]
        assert sorted(actual_names) == sorted(expected.split()), name
        assert [argument.name for argument in arguments if not argument.parameter.help] == [], name


@pytest.mark.parametrize(
    ("line", "expected_options"),
    [
        ("sample a --out b", pipeline.SampleOptions(None, None, None, 0, "auto", None)),
        ("map a --out b", pipeline.MapOptions(False, 40, None)),
        ("muse a --out b", pipeline.MuseOptions(None, 0, (), 0.003)),
        ("forecast --out b", pipeline.ForecastOptions((), (), (), 1.2, 100, 10, 0, False)),
        ("simulate --out b", pipeline.SimulateOptions((260, 260), 3.0, 5.8, False, 0)),
        (
            "sample --steps=2 --out b a --steps 3 --method paper",
            pipeline.SampleOptions(steps=3, method="paper"),
        ),
        (
            "qe a --bins 100 200 3e2 --more-maps [x].fits y --pairs EB --out b",
            pipeline.QuadraticOptions(["EB"], [100, 200, 300], more_maps=["[x].fits", "y"]),
        ),
        ("simulate --out b --shape 30 40 --noise -1", pipeline.SimulateOptions((30, 40), noise=-1)),
    ],
)
def test_flags_and_defaults_give_the_expected_options(parser, line, expected_options):
    assert parse_arguments(parser, line)["options"] == expected_options


def test_repeated_list_flag_overrides_its_earlier_values(tmp_path):
    line = "forecast --noise 1 2 --ell-max 1500 --noise=3 --simulations 0 --noise 5 --quiet --out"
    assert main([*line.split(), str(tmp_path)]) == 0
    forecasts = json.loads((tmp_path / "summary.json").read_text())["forecasts"]
    assert [(case["noise"], case["ell_max"]) for case in forecasts.values()] == [(5, 1500)]


def test_reproduce_passes_one_seed_and_the_paper_size_to_every_noise_level(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "fieldlens.pipeline.commands.neural.reproduce.run_neural_reproduce",
        lambda *args, **kwargs: calls.append(args) or [],
    )
    assert main(["neural", "reproduce", "--out", "a", "--seed", "3", "--no-whiten"]) == 0
    ((_, sources, training, evaluation, device),) = calls
    assert [source.noise for source in sources] == [0, 1, 2, 5]
    assert training == Training(size="paper", whiten=False, seed=3)
    assert (evaluation, device) == (Evaluation(seed=3), "auto")


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("", "a command is required"),
        ("neural", "see fieldlens neural --help"),
        ("smaple a --out b", "smaple"),
        ("sample a", "--out"),
        ("sample a --out b --step 2", "--step"),
        ("sample a --out b --steps 2.5", "must be an integer"),
        ("sample a --out b --steps 25e-1", "must be an integer"),
        ("sample a --out b --ess 2 --steps 2", "ess"),
        ("sample a --out b --method nuts", "--method"),
        ("sample a --out b --mpi --scheduler x", "mutually exclusive"),
        ("validate a --out b --real-noise --surveys c", "mutually exclusive"),
        ("qe a --out b --bins", "--bins"),
        ("report --out b", "RUNS"),
        ("simulate --out b --set A_phi", "A_phi=1.2"),
    ],
)
def test_invalid_arguments_give_one_message_and_status_2(capsys, line, expected_message):
    assert main(line.split()) == 2
    output, errors = capsys.readouterr()
    (message,) = errors.splitlines()
    assert output == ""
    assert expected_message in message


def test_memory_error_gives_one_message_and_status_1(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "fieldlens.pipeline.commands.simulate.run_simulate", lambda *_: np.empty(2**60, np.uint8)
    )
    assert main(["simulate", "--out", str(tmp_path)]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("fieldlens: error: out of memory (Unable to allocate")


def test_version_flag_prints_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"fieldlens {fl.__version__}\n"


def test_help_loads_no_heavy_library():
    script = """
import contextlib, sys
from fieldlens.cli import main
for line in "--help", "sample --help", "neural train --help":
    with contextlib.suppress(SystemExit):
        main(line.split())
assert not {"pydantic", "torch", "numba", "astropy", "matplotlib"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_command_reference_has_every_command_with_its_defaults():
    reference = generate_command_reference()
    assert all(f"# fieldlens {name}\n" in reference for name in EXPECTED_ARGUMENTS)
    assert "[default: 260 260]" in reference
    assert "--no-quiet" not in reference
