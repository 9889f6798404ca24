"""Compares each public operation on CUDA with the CPU, whose results the other tests verify."""

from types import SimpleNamespace

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.backends import get_backend
from fieldlens.inference.mcmc.adaptive_hmc import AdaptiveHmcSampler
from fieldlens.inference.mcmc.settings import SAMPLERS_BY_METHOD
from tests.surveys import build_small_posterior

SPECTRA = fl.fiducial_spectra(lensed=True)
BATCH_FACTORS = np.array([0.5, 2.0])


def build_operands(shape, dtype, backend):
    """Build fields and operators with the same values on either backend."""
    host_grid = fl.Grid(shape, (3.0, -2.5), dtype)
    grid = host_grid.replace(backend=backend)
    t, p, tp = (fl.Space(host_grid, spin).white_noise(1, (2,)).to_backend(backend) for spin in (0, 2, (0, 2)))
    phi = fl.covariance(host_grid, PP=fl.fiducial_spectra()["PP"]).sample(2, (2,)).to_backend(backend)
    pixel_weights = fl.Diagonal(1 + t[0] * t[0])
    fourier_weights = fl.fourier_filter(grid, lambda ell: 1 + ell / 3000)
    return SimpleNamespace(
        grid=grid,
        t=t,
        p=p,
        tp=tp,
        phi=phi,
        W=pixel_weights,
        C=fl.covariance(grid, EE=SPECTRA["EE"], BB=SPECTRA["BB"]),
        F=fourier_weights,
        N=pixel_weights + fourier_weights,
    )


OPERATIONS = {
    "bases": lambda x: [field.to(basis) for field in (x.t, x.p, x.tp) for basis in fl.Basis],
    "from modes": lambda x: fl.EBFourier(x.p.to(fl.EBFourier).array, x.grid),
    "arithmetic": lambda x: (BATCH_FACTORS * x.p - x.t * x.p.to(fl.EBFourier) + 1) / (2 + x.t**2),
    "components": lambda x: [x.tp["B"], x.tp["P"], x.p[1], fl.stack([x.p, x.p.to(fl.EBMap)])],
    "dot": lambda x: [fl.dot(x.p, x.p[0].to(fl.EBFourier)), fl.dot(x.t.to(fl.Fourier), x.t)],
    "spectra": lambda x: [fl.power_spectrum(x.p, bins=2)["EE"], fl.correlation(x.t, x.p["Q"] + x.t, 2)],
    "diagonals": lambda x: [a @ x.p for a in (x.C.pinv, x.C.sqrt, x.W.inv, BATCH_FACTORS * x.F, x.C + x.F)],
    "complex diagonal": lambda x: fl.Diagonal(x.t[0].to(fl.Fourier)).H @ x.p,
    "rotations": lambda x: [fl.Rotation(degrees=angle).H @ x.tp for angle in (10, BATCH_FACTORS, 20 * x.t)],
    "determinants": lambda x: [a.logdet() for a in (x.C, x.W @ x.F @ x.W.H, BATCH_FACTORS * (x.W @ x.F))],
    "inverse": lambda x: x.N.inv @ x.p,
    "inverse, not positive": lambda x: (x.W @ x.F + 1).inv @ x.t,
    "square root": lambda x: x.N.sqrt @ x.t[0],
    "estimated determinant": lambda x: fl.estimate_logdet(x.N, probes=4)[0],
    "dense": lambda x: fl.to_dense(x.W @ x.F),
    "check_operator": lambda x: np.array(len(fl.check_operator(x.N, tolerance=1e-3))),
    "lensing": lambda x: [fl.LenseFlow(x.phi) @ field for field in (x.t, x.p, x.tp, x.p[0])],
    "one potential for a batch": lambda x: fl.LenseFlow(x.phi[0].to(fl.Map)).H @ x.tp,
    "delensing": lambda x: [
        flow @ x.p for flow in (fl.LenseFlow(x.phi, 1e-5).inv, fl.LenseFlow(x.phi, 1e-5).inv.H)
    ],
    "kappa": lambda x: fl.kappa(x.phi),
}


def collect_host_arrays(result, backend):
    """Flatten nested dicts and lists of fields and arrays to a list of NumPy arrays."""
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, list):
        return [array for entry in result for array in collect_host_arrays(entry, backend)]
    if isinstance(result, fl.Field):
        assert result.grid.backend == backend
        return [result.to_backend("cpu").array]
    return [get_backend(backend).to_host(result)]


def assert_backends_agree(compute_result, cuda, tolerance):
    cpu_arrays = collect_host_arrays(compute_result("cpu"), "cpu")
    cuda_arrays = collect_host_arrays(compute_result(cuda), cuda)
    for actual, expected in zip(cuda_arrays, cpu_arrays, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"), [((8, 8), "float32", 2e-4), ((9, 12), "float64", 2e-5)]
)
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_on_cuda_matches_cpu(name, shape, dtype, tolerance, cuda):
    assert_backends_agree(
        lambda backend: OPERATIONS[name](build_operands(shape, dtype, backend)), cuda, tolerance
    )


def build_general_posterior(x):
    """Build a model with scalar, vector and fixed parameters, and a latent field of rotation angles."""
    f = fl.Latent("f", x.grid, 2)
    phi = fl.Latent("phi", x.grid)
    angle = fl.Latent("angle", x.grid)
    A = fl.Parameter("A", 1.0, fl.Uniform(0, 3))
    gain = fl.Parameter("gain", 1.1)
    psi = fl.Parameter("psi", 1.0, fl.Gaussian())
    beta = fl.Parameter("beta", 0.1, fl.Gaussian(), shape=(2,))
    beam = x.F + beta[0] * x.F @ x.F + beta[1] * x.W
    mean = gain * fl.Rotation(degrees=psi) @ fl.Rotation(degrees=angle) @ beam @ fl.LenseFlow(phi) @ f
    return fl.Posterior(
        fl.Normal(f, cov=x.C + 1),
        fl.Normal(angle, cov=1.0),
        fl.Normal(phi, cov=A * fl.covariance(x.grid, PP=fl.fiducial_spectra()["PP"])),
        fl.Normal(fl.Observed("d", x.p[1]), mean=mean, cov=x.W @ (gain * x.F) @ x.W.H),
    )


def test_logpdf_and_gradient_on_cuda_match_cpu(cuda):
    def compute_result(backend):
        x = build_operands((9, 8), "float64", backend)
        posterior = build_general_posterior(x)
        values = {"f": x.p, "phi": x.phi, "angle": x.t[0], "A": BATCH_FACTORS}
        return [*posterior.logpdf_and_gradient(**values), posterior.given(**values).logpdf(beta=[0.0, 0.3])]

    assert_backends_agree(compute_result, cuda, 1e-9)


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"), [((12, 10), "float64", 1e-3), ((64, 65), "float32", 1e-2)]
)
def test_wiener_filter_and_joint_map_on_cuda_match_cpu(shape, dtype, tolerance, cuda):
    truth = build_small_posterior(shape, dtype=dtype, noise=6.0).simulate(1)

    def compute_result(backend):
        d, phi = (truth[name].to_backend(backend) for name in ("d", "phi"))
        posterior = build_small_posterior(shape, dtype=dtype, noise=6.0, backend=backend).with_data(d=d)
        return [
            fl.wiener_filter(posterior, phi=phi),
            fl.kappa(fl.joint_map(posterior, tolerance=1e-4)["phi"]),
        ]

    assert_backends_agree(compute_result, cuda, tolerance)


def test_repeated_gradient_evaluator_matches_direct_evaluation_at_each_position(backend, rng):
    sampler = AdaptiveHmcSampler(
        build_small_posterior((12, 10), ("A_phi", "P_cal"), backend=backend), chain_batch_shape=(2,)
    )
    target = sampler.target
    positions = [sampler.initialize_state(rng).position for _ in range(4)]
    schedules = target.flows.plan_schedules(positions[0])
    active_names = target.field_names + target.parameter_names
    evaluate = target.build_evaluator(target.evaluate(positions[0], schedules, active_names), schedules)
    for actual in [evaluate(position) for position in positions]:
        expected = target.evaluate(actual.position, schedules, active_names)
        for pair in zip(actual.arrays, expected.arrays, strict=True):
            np.testing.assert_array_equal(*map(target.device.to_host, pair))


def test_gradient_uses_cuda_graph_unless_it_reads_values_on_host(cuda, rng):
    x = build_operands((8, 8), "float32", cuda)
    signal = fl.Latent("signal", x.grid)
    for cov, expects_graph in [(x.F, True), (x.N, False)]:
        sampler = AdaptiveHmcSampler(
            fl.Posterior(
                fl.Normal(signal, cov=1.0), fl.Normal(fl.Observed("d", x.t[0]), mean=signal, cov=cov)
            )
        )
        target = sampler.target
        position = sampler.initialize_state(rng).position
        start = target.evaluate(position, {}, target.field_names)
        evaluate = target.build_evaluator(start, {})
        for _ in range(3):
            assert float(evaluate(position).log_density) == pytest.approx(float(start.log_density))
        assert (target._thread_cache.evaluate._graph is not None) == expects_graph


def test_lenseflow_rejects_potential_with_caustics(backend):
    x = build_operands((8, 8), "float32", backend)
    with pytest.raises(fl.LensError, match="caustic"):
        fl.LenseFlow(100 * x.phi) @ x.p


def test_adding_fields_on_different_backends_raises(cuda):
    field = fl.Space(fl.Grid(8, 3.0)).white_noise(0)
    with pytest.raises(fl.InputError, match=r"backend='cpu'.*backend='cuda'"):
        field + field.to_backend(cuda)


def test_white_noise_is_standard_normal_and_reproducible_from_seed(backend):
    space = fl.Space(fl.Grid(101, 3.0, backend=backend), 2)
    first, same_seed, other_seed = (space.white_noise(seed).to_backend("cpu").array for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, same_seed)
    moments = [first.mean(), np.mean(first * other_seed), np.mean(first**2) - 1, (np.mean(first**4) - 3) / 7]
    assert np.abs(moments).max() < 5 / np.sqrt(first.size)


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_sampler_moves_chains_of_general_model_on_cuda(method, cuda):
    sampler = SAMPLERS_BY_METHOD[method](
        build_general_posterior(build_operands((8, 8), "float32", cuda)), warmup=2, chain_batch_shape=(3,)
    )
    state = sampler.initialize_state(np.random.default_rng(0))
    log_densities = []
    for _ in range(4):
        state, info = sampler.run_iteration(state)
        log_densities.append(collect_host_arrays(info.point.log_density, cuda)[0])
    first, *_, last = log_densities
    assert np.isfinite(last).all()
    assert len({*first, *last}) > 3
