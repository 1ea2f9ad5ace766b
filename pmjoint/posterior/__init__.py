"""Everything that takes a fit. None of it needs the model or compiles a graph."""
