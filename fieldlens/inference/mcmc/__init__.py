"""Markov chain Monte Carlo (MCMC).

- Kernels: ``hmc`` and ``griddy_gibbs``.
- Samplers, which combine the kernels into one iteration: ``adaptive_hmc`` (the default) and ``gibbs``.
- Warm-up: ``initialization`` and ``adaptation``.
- Running and storing chains: ``driver``, ``chain_runner``, ``convergence`` and ``checkpointing``.
"""
