"""Comparisons with stored results of CMBLensing.jl."""

import pytest

import fieldlens as fl
from tests.reference import compute_relative_error, load_reference_problem


@pytest.fixture(scope="module", params=["float32", "float64"])
def problem(request, shared):
    return load_reference_problem(shared, request.param)


def get_true_fields(maps):
    return {"f": maps["unlensed"], "phi": maps["phi"]}


def test_lensed_field_matches_cmblensing_jl(problem):
    _, maps = problem
    assert compute_relative_error(fl.LenseFlow(maps["phi"]) @ maps["unlensed"], maps["lensed"]) < 1e-3


def test_adjoint_flow_matches_cmblensing_jl(problem):
    _, maps = problem
    actual = fl.LenseFlow(maps["phi"]).H @ maps["unlensed"]
    assert compute_relative_error(actual, maps["adjoint_lensed"]) < 1e-3


def test_data_chi_squared_matches_cmblensing_jl(problem):
    posterior, maps = problem
    assert posterior.chi_squared(**get_true_fields(maps))["d"] == pytest.approx(131006, abs=1)


def test_cmb_field_gradient_matches_cmblensing_jl(shared):
    # The prior divides by the very small B power, which float32 maps cannot resolve.
    posterior, maps = load_reference_problem(shared, "float64")
    assert compute_relative_error(posterior.gradient(**get_true_fields(maps))["f"], maps["grad_f"]) < 1e-4


def test_directional_derivative_along_phi_matches_cmblensing_jl(problem):
    posterior, maps = problem
    derivative = fl.dot(posterior.gradient(**get_true_fields(maps))["phi"], maps["phi"])
    assert derivative == pytest.approx(fl.dot(maps["grad_phi"], maps["phi"]), rel=1e-3)
