"""The distribution of a measurement around its subject's curve."""

from pmjoint.components.priors import Component


class Family(Component):
    """Base of the families."""


class Normal(Family):
    """Normal errors with one SD. Priors: ``"sigma"`` or ``"variance"``."""

    prior_names = ("sigma", "variance")
