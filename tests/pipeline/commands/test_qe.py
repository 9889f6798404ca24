"""The commands ``qe`` and ``report``."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.cli import main
from fieldlens.inference.quadratic.bias_simulations import BiasSimulator
from fieldlens.io.chains.datatree import build_chain
from tests.pipeline.conftest import snapshot_directory

MIN_SIMULATIONS = ("--simulations", "60")


@pytest.fixture(autouse=True)
def few_mean_field_sets(monkeypatch):
    monkeypatch.setattr("fieldlens.inference.quadratic.driver._MEAN_FIELD_SET_COUNT", 2)


def write_chain(path, converged=1, **draws):
    chain = build_chain(draws, {"lp": np.zeros((2, 200))}, {}, {}, 0, {"converged": converged})
    fl.write_chain(path, chain)
    return str(path)


def test_interrupted_and_extended_run_matches_an_uninterrupted_one(survey_files, monkeypatch):
    with fl.using_threads(2):
        status, output, _ = survey_files.run_command("qe", "--simulations", "80", out="reference")
    reference = survey_files.read_summary("reference")
    assert (status, reference["converged"]) == (0, False)
    assert "NOT enough simulations" in output
    assert output.count("degrees of freedom (PTE ") == 2
    expected_a_phi = reference["parameters"]["A_phi"]
    assert abs(expected_a_phi["mean"] - 1) < 3 * expected_a_phi["sd"]
    table = np.genfromtxt(survey_files.directory / "reference" / "bandpowers.txt", names=True)
    covariance = np.loadtxt(survey_files.directory / "reference" / "covariance.txt")
    np.testing.assert_allclose(
        table["C_L"], table["f_ps"] * (table["biased"] - table["n0"] - table["n1"]), 1e-5
    )
    np.testing.assert_allclose(np.diag(covariance), table["sd"] ** 2, 1e-6)
    mask = survey_files.mask
    assert (
        fl.correlation(mask * survey_files.read_kappa("reference"), mask * survey_files.kappa, [100, 600])[0]
        > 0.5
    )

    simulate_set = BiasSimulator.__call__
    simulated_indices = []

    def interrupt_fifth_call(simulator, set_index, mean_fields):
        simulated_indices.append(set_index)
        if len(simulated_indices) == 5:
            raise KeyboardInterrupt
        return simulate_set(simulator, set_index, mean_fields)

    monkeypatch.setattr(BiasSimulator, "__call__", interrupt_fifth_call)
    assert survey_files.run_command("qe", *MIN_SIMULATIONS)[0] == 130
    assert survey_files.run_command("map")[0] == 2
    assert survey_files.run_command("qe", *MIN_SIMULATIONS)[0] == 0
    expected_files = snapshot_directory(survey_files.directory)
    assert survey_files.run_command("qe", *MIN_SIMULATIONS)[0] == 0
    assert survey_files.run_command("qe", "--seed", "1")[0] == 2
    assert survey_files.run_command("qe", "--pairs", "EB")[0] == 2
    assert snapshot_directory(survey_files.directory) == expected_files
    (survey_files.directory / "out" / "simulations" / "set-00001.npz").write_bytes(b"PK")
    assert survey_files.run_command("qe", "--simulations", "80")[0] == 0
    assert simulated_indices == [0, 1, 0, 1, 2, 2, 3, 4, 5, 1, 6, 7]
    assert survey_files.read_summary()["parameters"]["A_phi"] == pytest.approx(expected_a_phi, rel=0.01)


def test_more_maps_share_the_simulations_and_systematics_of_a_chain_are_corrected(survey_files, rng):
    data = survey_files.data
    missing_temperature = np.full((1, *data.grid.shape), np.nan)  # T is not needed without leakage
    survey_files.write_map(
        "copy.fits", fl.TQUMap(np.concatenate([missing_temperature, data.array]), data.grid)
    )
    copy_path = str(survey_files.directory / "copy.fits")
    assert survey_files.run_command("qe", *MIN_SIMULATIONS, "--more-maps", copy_path, out="reference")[0] == 0
    reference = survey_files.read_summary("reference")
    expected_a_phi = reference["parameters"]["A_phi"]
    assert list(reference["more_maps"]) == [copy_path]
    assert reference["more_maps"][copy_path]["parameters"]["A_phi"] == pytest.approx(expected_a_phi)

    survey_files.write_map("data.fits", 1.4 * fl.Rotation(degrees=4.0) @ data)
    fixed_values = "ell_max = 2000\n[model]\nvalues = {P_cal = 1, psi_pol_deg = 0}\n"
    survey_files.edit_config("ell_max = 2000\n", fixed_values)
    _, output, _ = survey_files.run_command("qe", *MIN_SIMULATIONS, "--no-check", out="uncorrected")
    assert "do NOT match the simulations" in output

    survey_files.edit_config(fixed_values, "ell_max = 2000\n")
    draws = {"P_cal": rng.normal(1.4, 0.014, (2, 200)), "psi_pol_deg": rng.normal(4, 0.1, (2, 200))}
    chain_path = write_chain(survey_files.directory / "chain.zarr", **draws)
    assert survey_files.run_command("qe", *MIN_SIMULATIONS, "--systematics", chain_path)[0] == 0
    corrected = survey_files.read_summary()
    corrected_mean = corrected["parameters"]["A_phi"]["mean"]
    assert corrected_mean == pytest.approx(expected_a_phi["mean"], abs=expected_a_phi["sd"])
    # The spectrum scales as the fourth power of the maps.
    assert corrected["shifts"]["P_cal"] == pytest.approx(-0.04 * corrected_mean, rel=0.3)
    assert abs(corrected["shifts"]["psi_pol_deg"]) < 0.02


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--pairs", "TT"], "some of EE, EB, BB"),
        (["--pairs", "BB"], "not with BB"),
        (["--simulations", "60", "--bins", *map(str, range(300, 1900, 70))], "22 bins needs"),
        (["--pairs", "EX"], "no estimator 'EX'"),
        (["--bins", "500", "200"], "increasing"),
        (["--bins", "1", "2", "900"], "1 <= L < 2 has no mode"),
        (["--simulations", "5"], "from 60 to"),
        (["--more-maps", "missing.fits"], "missing.fits"),
        (["--systematics", "unconverged.zarr"], "has not converged"),
        (["--systematics", "amplitude.zarr"], "samples none of"),
    ],
)
def test_invalid_option_is_reported_and_creates_no_directory(
    survey_files, monkeypatch, options, expected_message
):
    monkeypatch.chdir(survey_files.directory)
    write_chain("unconverged.zarr", converged=0, P_cal=np.ones((2, 200)))
    write_chain("amplitude.zarr", A_phi=np.ones((2, 200)))
    status, _, error = survey_files.run_command("qe", *options)
    assert status == 2
    assert expected_message in error
    assert not (survey_files.directory / "out").exists()


@pytest.mark.usefixtures("short_warmup")
def test_report_compares_runs_with_the_first(survey_files, monkeypatch, capsys):
    monkeypatch.chdir(survey_files.directory)
    survey_files.run_command("sample", "--steps", "8", "--chains", "2", out="<b>$chain$")
    survey_files.run_command("qe", *MIN_SIMULATIONS, out="qe")
    assert main(["report", "<b>$chain$", "qe", "--out", "comparison"]) == 0
    baseline = survey_files.read_summary("<b>$chain$")["parameters"]["A_phi"]
    quadratic = survey_files.read_summary("qe")["parameters"]["A_phi"]
    row = survey_files.read_summary("comparison")["runs"]["qe"]
    assert row["shift"] == quadratic["mean"] - baseline["mean"]
    assert row["sd_ratio"] == quadratic["sd"] / baseline["sd"]
    html = (survey_files.directory / "comparison" / "report.html").read_text()
    for expected_text in ("&lt;b&gt;$chain$: The MCMC chains have NOT", "(Figure 12)", "(Figure 13)"):
        assert expected_text in html
    assert main(["report", "qe", "missing", "--out", "new"]) == 2
    assert main(["report", "comparison", "--out", "new"]) == 2
    assert main(["report", "qe", "--out", "qe"]) == 2
    assert "Traceback" not in capsys.readouterr().err
