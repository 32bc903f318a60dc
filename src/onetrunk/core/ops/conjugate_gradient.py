"""Solving a linear system whose matrix is known only by its products."""

from collections.abc import Callable

from torch import Tensor

_SOLVED = 1e-10  # the residual's squared length, as a share of the first, at which fp32 is spent
_CHUNK = 2**20


def dot(left: Tensor, right: Tensor) -> float:
    """Return a dot product, in pieces, since one long sum in fp32 would lose digits."""
    parts = map(Tensor.dot, left.split(_CHUNK), right.split(_CHUNK))
    return float(sum(part.double() for part in parts))


def conjugate_gradient(
    multiply: Callable[[Tensor], Tensor], target: Tensor, steps: int
) -> tuple[Tensor, float]:
    """Approach the x with Ax = `target`, for a positive definite A. Return x and xᵀAx.

    The memory of `target` is used for the residual.
    """
    solution, residual, direction = target.new_zeros(target.shape), target, target.clone()
    size = first_size = dot(residual, residual)
    curvature = 0.0
    for _ in range(steps):
        if not size > _SOLVED * first_size:
            break
        product = multiply(direction)
        length = size / dot(direction, product)
        solution.add_(direction, alpha=length)
        residual.sub_(product, alpha=length)
        del product  # before the next is made
        curvature += length * size  # the directions are conjugate, so their parts add up
        size, last_size = dot(residual, residual), size
        direction.mul_(size / last_size).add_(residual)
    return solution, curvature
