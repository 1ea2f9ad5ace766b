"""Run nutpie on a joint model, and check the result."""
