"""Builders that assemble a plain ``pm.Model``."""
