"""`sextus calibrate`."""


def calibrate() -> None:
    """Refit a bundle's verdict and threshold on your own graded answers."""
