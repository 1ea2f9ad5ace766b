"""The compiled likelihood, and the programs that it runs."""
