import itertools

import numpy as np

from fieldlens.runtime.random_streams import Stream, make_rng


def test_streams_differ_from_each_other_and_from_chains_for_small_seeds():
    generators = [make_rng(stream, seed) for stream, seed in itertools.product(Stream, (0, 2, 3))]
    generators += np.random.default_rng(0).spawn(8)
    assert len({rng.integers(2**63) for rng in generators}) == len(generators)


def test_make_rng_reproduces_the_entropy_of_stored_runs():
    assert make_rng(Stream.MUSE, 5, 7).random() == np.random.default_rng([21, 5, 7]).random()
    assert make_rng(Stream.VALIDATION, 5, 7).random() == np.random.default_rng([5, 40, 7]).random()
