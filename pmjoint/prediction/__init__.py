"""Predictions from a fit, for its own subjects or new ones."""
