"""`sextus import`."""


def import_() -> None:
    """Make a bundle of weights that were trained elsewhere."""
