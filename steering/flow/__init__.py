"""The correction: a learned flow from a prompt's state to a point in an SVD basis."""
