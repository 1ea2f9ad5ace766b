"""Reading and checking tables, and coding covariates, for fitting and prediction alike."""

from pmjoint.data.changing import changes
from pmjoint.data.coding import Coding
from pmjoint.data.formula import check_formula
from pmjoint.data.histories import Histories
from pmjoint.data.joint import JointData
from pmjoint.data.labels import label_key, label_of, position_of, short, some
from pmjoint.data.layout import Layout

__all__ = [
    "Coding",
    "Histories",
    "JointData",
    "Layout",
    "changes",
    "check_formula",
    "label_key",
    "label_of",
    "position_of",
    "short",
    "some",
]
