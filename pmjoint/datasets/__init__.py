"""Example data."""

from pmjoint.datasets.masking import mask_causes
from pmjoint.datasets.mayo import pbc

__all__ = ["mask_causes", "pbc"]
