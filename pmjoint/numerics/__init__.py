"""Quadrature rules and compiled kernels. Nothing here knows about specs, tables or PyMC."""
