"""Whether a fit describes its own data."""
