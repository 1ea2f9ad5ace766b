"""The builders, and the PyMC graph."""
