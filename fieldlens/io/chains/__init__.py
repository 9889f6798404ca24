"""Storage of MCMC chains in zarr."""
