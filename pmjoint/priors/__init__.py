"""The default priors, as blocks of coefficients that are scaled to the data."""
