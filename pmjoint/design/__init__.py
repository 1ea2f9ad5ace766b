"""A spec and data as matrices, for training data and new data alike."""
