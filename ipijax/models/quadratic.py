"""A fit's loss near its weights, from which its steps and its jackknife come."""

from typing import NamedTuple

import numpy as np


class Quadratic(NamedTuple):
    """Each block's curvature and slope, and a prior's precision and the weights' offset from it."""

    curvature: np.ndarray
    slope: np.ndarray
    precision: np.ndarray
    offset: np.ndarray

    def inverse(self, without: np.ndarray | float = 0.0, damping: float = 0.0) -> np.ndarray:
        matrix = self.curvature.sum(0) - without + np.diag(self.precision)
        scale = np.sqrt(np.maximum(np.diagonal(matrix, 0, -2, -1), self.precision))
        outer = scale[..., :, None] * scale[..., None, :]
        return np.linalg.inv(matrix / outer + (damping + 1e-13) * np.eye(len(self.offset))) / outer

    @property
    def gradient(self) -> np.ndarray:
        return self.slope.sum(0) + self.precision * self.offset

    def step(self, damping: float = 0.0) -> np.ndarray:
        return -self.inverse(damping=damping) @ self.gradient

    def replicas(self) -> np.ndarray:
        """The step to the best weights without each block."""
        return -np.einsum("bpq,bq->bp", self.inverse(self.curvature), self.gradient - self.slope)

    def variances(self) -> np.ndarray:
        """The greater of the jackknife's, and what white noise would give."""
        return np.maximum((len(self.slope) - 1) * self.replicas().var(0), np.diag(self.inverse()))

    def without(self, k: int) -> "Quadratic":
        """With one weight set to zero."""
        kept = np.arange(len(self.offset)) != k
        slope = self.slope - self.curvature[:, :, k] * self.offset[k]
        curvature = self.curvature[:, kept][:, :, kept]
        return Quadratic(curvature, slope[:, kept], self.precision[kept], self.offset[kept])
