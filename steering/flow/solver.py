"""Follows a vector field from time 0 to time 1."""

from collections.abc import Callable

from torch import Tensor


def midpoint(velocity: Callable[[Tensor, float], Tensor], point: Tensor, steps: int) -> Tensor:
    """Where `point` is at time 1, by the midpoint rule."""
    for step in range(steps):
        middle = point.add(velocity(point, step / steps), alpha=0.5 / steps)
        point = point.add(velocity(middle, (step + 0.5) / steps), alpha=1 / steps)
    return point
