"""How well risks predict outcomes, under censoring, competing events and unknown causes."""
