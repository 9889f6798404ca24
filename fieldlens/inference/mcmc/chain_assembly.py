"""Combines the records of all groups into arrays with a leading chain axis, and into a ``DataTree``."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fieldlens.inference.mcmc.chain_record import Arrays, ChainRecord
from fieldlens.inference.mcmc.sampler import Sampler
from fieldlens.io.chains.datatree import build_chain

if TYPE_CHECKING:
    import xarray


def stack_groups(sampler: Sampler, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Combine one array per group into an array whose first axis indexes the chains."""
    return np.concatenate(arrays) if sampler.chain_batch_shape else np.stack(arrays)


def _list_common_names(mappings: Sequence[Mapping[str, object]]) -> list[str]:
    return [name for name in mappings[0] if all(name in mapping for mapping in mappings)]


def _stack_draws(sampler: Sampler, groups: Sequence[Arrays], draw_count: int) -> Arrays:
    draw_axis = len(sampler.chain_batch_shape)
    return {
        name: stack_groups(sampler, [np.moveaxis(group[name][:draw_count], 0, draw_axis) for group in groups])
        for name in _list_common_names(groups)
    }


def collect_draws(sampler: Sampler, records: Sequence[ChainRecord], draw_count: int) -> tuple[Arrays, Arrays]:
    """Return the parameters and the statistics of the first ``draw_count`` draws, as (chains, draws, ...)."""
    parameters = _stack_draws(sampler, [record.parameters for record in records], draw_count)
    statistics = _stack_draws(sampler, [record.statistics for record in records], draw_count)
    return parameters, statistics


def _compute_map_moments(sampler: Sampler, records: Sequence[ChainRecord]) -> tuple[Arrays, Arrays]:
    """Return each chain's mean of every latent and derived field, and its variance of every derived field."""
    means = {
        name: stack_groups(sampler, [record.sums[name] / record.draw_count for record in records])
        for name in records[0].sums
    }
    variances = {}
    for name in _list_common_names([record.moments for record in records]):
        groups = [record.moments[name] for record in records]
        mean = stack_groups(sampler, [group.total / group.draw_count for group in groups])
        mean_square = stack_groups(sampler, [group.squared_total / group.draw_count for group in groups])
        variances[name] = np.maximum(mean_square - mean**2, 0)
        # A latent field's own mean includes any draws from before it was derived, but its grid may differ.
        if name not in means or means[name].shape != mean.shape:
            means[name] = mean
    return means, variances


def assemble_chain(
    sampler: Sampler, records: Sequence[ChainRecord], attributes: Mapping[str, object]
) -> "xarray.DataTree":
    """Return the draws that every chain has reached, and each chain's mean fields."""
    parameters, statistics = collect_draws(sampler, records, min(record.draw_count for record in records))
    means, variances = _compute_map_moments(sampler, records)
    return build_chain(parameters, statistics, means, variances, len(sampler.data_batch_shape), attributes)
