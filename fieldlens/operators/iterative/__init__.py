"""Iterative methods: conjugate gradient, Lanczos, square roots and log-determinants."""
