"""A script that writes the same T, Q and U to the current directory in each layout of spt3g_software."""

from itertools import product

import numpy as np
from spt3g import core, maps

UNITS = core.G3Units
TQU = np.random.default_rng(0).standard_normal((3, 40, 50))
WEIGHTS = {"TT": 2, "TQ": 0.1, "TU": 0.2, "QQ": 1, "QU": 0.15, "UU": 1.2}


def make_stokes_map(name, values, projection, convention):
    ny, nx = values.shape
    plane = maps.FlatSkyMap(
        nx,
        ny,
        6 * UNITS.arcmin,
        proj=getattr(maps.MapProjection, f"Proj{projection}"),
        alpha_center=20 * UNITS.deg,
        delta_center=-57.5 * UNITS.deg,
        weighted=False,
        pol_type=getattr(maps.MapPolType, name),
        pol_conv=getattr(maps.MapPolConv, convention),
    )
    sign = -1 if (name, convention) == ("U", "IAU") else 1
    np.asarray(plane)[:] = values * UNITS.uK * sign
    return plane


def write_layout(projection, convention, is_weighted, is_flattened, compression):
    t, q, u = (
        make_stokes_map(name, values, projection, convention) for name, values in zip("TQU", TQU, strict=True)
    )
    weights = None
    if is_weighted:
        weights = maps.G3SkyMapWeights(t)
        for name, value in WEIGHTS.items():
            np.asarray(getattr(weights, name))[:] = value
        maps.apply_weights(t, q, u, weights)
    if is_flattened:
        maps.flatten_pol(q, u, weights)
    file_name = f"{projection}-{convention}-{is_weighted}-{is_flattened}-{compression}.fits"
    maps.fitsio.save_skymap_fits(file_name, t, q, u, W=weights, compress=compression)


np.save("expected.npy", TQU)
PROJECTIONS = ("ZEA", "SFL", "CAR", "CEA")
for layout in product(PROJECTIONS, ("IAU", "COSMO"), (False, True), (False, True), (False, "GZIP_2")):
    write_layout(*layout)
