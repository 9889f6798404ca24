"""Statistics of MCMC chains: diagnostics, moments of maps and coverage tests."""
