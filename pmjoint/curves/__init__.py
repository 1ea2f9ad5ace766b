"""Hazards, outcomes and draws of them, for subjects whose effects are known."""
