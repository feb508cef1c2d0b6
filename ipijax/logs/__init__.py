"""Learning from logs: steps, sliding windows, the one loop, and a verdict without a model."""

from ipijax.logs.learn import default_method, learn, refuse_transforms, sized

DEFAULT_TOLERANCE = 0.15

__all__ = ["DEFAULT_TOLERANCE", "default_method", "learn", "refuse_transforms", "sized"]
