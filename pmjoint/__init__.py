"""Bayesian joint models of repeated markers and competing risks, on PyMC."""

import lazy_loader

# The public names are in __init__.pyi. Each loads on first use, which keeps the import quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
