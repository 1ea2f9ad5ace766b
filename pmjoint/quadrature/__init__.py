"""Rules for integrals over time and over the random effects."""
