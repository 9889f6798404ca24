"""LenseFlow: lensing as the solution of an ODE, with its adjoint, inverse and gradients."""
