"""Data drawn from a joint model."""
