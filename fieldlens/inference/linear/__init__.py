"""Linear inference at a fixed lensing potential: Wiener filters and constrained realizations."""
