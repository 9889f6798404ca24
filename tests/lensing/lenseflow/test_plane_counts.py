"""Flows of fields with one, two and three planes, which share a potential and are not padded to pairs."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.backends import threads
from fieldlens.lensing import FiniteDifferenceFlow
from tests.lensing.lenseflow.runge_kutta_reference import RungeKuttaFlow
from tests.lensing.potentials import draw_fiducial_phi

parametrize_flow_class = pytest.mark.parametrize("flow_class", [fl.LenseFlow, FiniteDifferenceFlow])
parametrize_shape = pytest.mark.parametrize("shape", [(9, 7), (5, 16)], ids=str)


def compute_flow_and_gradients(flow_class, phi, f, weights):
    """Return host planes of the lensed field, and of the gradients of its inner product with ``weights``."""
    lensed = flow_class(fl.Latent("phi", phi.grid)) @ fl.Latent("f", f.grid, f.spin)
    gradients = fl.gradient(fl.dot(weights, lensed), f=f, phi=phi)
    fields = {"lensed": fl.evaluate(lensed, f=f, phi=phi), "f": gradients["f"], "phi": gradients["phi"]}
    return {name: field.to(fl.Basis.STOKES_MAP).to_backend("cpu").planes for name, field in fields.items()}


@parametrize_shape
@pytest.mark.parametrize("spin", [0, (0, 2)], ids=str)
def test_flow_with_odd_plane_count_matches_runge_kutta(spin, shape, backend):
    grid = fl.Grid(shape, (3.0, -2.0), "float64")
    phi = draw_fiducial_phi(grid).to(fl.Map)
    f = fl.Space(grid, spin).white_noise(1, (3,))
    flow = fl.LenseFlow(phi.to_backend(backend), 1e-8)
    reference = RungeKuttaFlow(phi.array, grid.dy, grid.dx)
    for operator, adjoint in [(flow, False), (flow.H, True)]:
        actual = (operator @ f.to_backend(backend)).to_backend("cpu")
        np.testing.assert_allclose(actual.array, reference.apply(f.array, 1e-9, adjoint).real, atol=1e-7)


@parametrize_flow_class
@parametrize_shape
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_tqu_flow_matches_separate_temperature_and_polarization_flows(batch, shape, flow_class, backend):
    grid = fl.Grid(shape, (3.0, -2.0), "float64", backend)
    phi = draw_fiducial_phi(grid, batch=batch)
    f, weights = fl.Space(grid, (0, 2)).white_noise(1, (2, *batch))
    joint = compute_flow_and_gradients(flow_class, phi, f, weights)
    temperature = compute_flow_and_gradients(flow_class, phi, f["T"], weights["T"])
    polarization = compute_flow_and_gradients(flow_class, phi, f["P"], weights["P"])
    for name, actual in joint.items():
        if name == "phi":
            expected = temperature[name] + polarization[name]
        else:
            expected = np.concatenate([temperature[name], polarization[name]], axis=-3)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-11 * abs(expected).max())


@parametrize_flow_class
@pytest.mark.parametrize("spin", [0, (0, 2)], ids=str)
def test_gradients_are_bitwise_independent_of_thread_count(monkeypatch, spin, flow_class):
    monkeypatch.setattr(threads, "_WORK_PER_THREAD", 100)
    grid = fl.Grid((21, 32), 3.0)
    phi = draw_fiducial_phi(grid)
    f, weights = fl.Space(grid, spin).white_noise(1, (2,))
    with fl.using_threads(1):
        expected = compute_flow_and_gradients(flow_class, phi, f, weights)
    with fl.using_threads(4):
        actual = compute_flow_and_gradients(flow_class, phi, f, weights)
    for name in expected:
        assert np.array_equal(actual[name], expected[name]), name
