"""Independent streams of random numbers from one seed.

Stored runs resume by drawing their simulations again, so a stream's entropy must never change. MCMC chains
use generators spawned from the seed, which are independent of every stream here.
"""

from enum import IntEnum, unique

import numpy as np


@unique
class Stream(IntEnum):
    """The purposes for which random numbers are drawn."""

    SIMULATED_SURVEY = 1
    FORECAST = 14
    MEAN_FIELD = 17
    MUSE = 21
    NOISE_FILL = 22
    ADDITIONAL_NOISE_FILL = 23
    QUADRATIC_ESTIMATOR = 33
    VALIDATION = 40


# The entropy of these streams starts with the seed. Any other stream's entropy starts with the stream.
_SEED_FIRST_STREAMS = {Stream.SIMULATED_SURVEY, Stream.VALIDATION}


def make_rng(stream: Stream, seed: int, *indices: int) -> np.random.Generator:
    """Return the generator of ``stream`` for a user's ``seed`` and the ``indices`` of one simulation."""
    prefix = [seed, int(stream)] if stream in _SEED_FIRST_STREAMS else [int(stream), seed]
    return np.random.default_rng([*prefix, *indices])
