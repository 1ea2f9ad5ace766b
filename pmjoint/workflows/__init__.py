"""Jobs that take many fits."""
