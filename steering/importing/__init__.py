"""Makes bundles of weights that were trained elsewhere."""
