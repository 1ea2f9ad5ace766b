"""A quick approximate fit, and the setup that it gives the builders."""
