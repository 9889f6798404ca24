import fieldlens as fl
from fieldlens.inference.linear.lensing_graph import find_lensing


def test_find_lensing_uses_graph_structure_when_names_are_swapped(rng):
    grid = fl.Grid(8, 3.0)
    cmb_field = fl.Latent("phi", grid, spin=2)
    potential = fl.Latent("f", grid)
    data = fl.Observed("d", fl.Space(grid, 2).white_noise(rng))
    priors = [fl.Normal(cmb_field, cov=1.0), fl.Normal(potential, cov=1e-14)]
    lensed = fl.Posterior(*priors, fl.Normal(data, mean=2 * fl.LenseFlow(potential) @ cmb_field, cov=1.0))
    lensing = find_lensing(lensed)
    assert (lensing.cmb, lensing.potential) == ("phi", "f")
    assert lensing.operator.phi is potential
    assert find_lensing(fl.Posterior(*priors, fl.Normal(data, mean=potential * cmb_field, cov=1.0))) is None
