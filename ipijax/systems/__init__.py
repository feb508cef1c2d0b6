"""Ready problems. Their physical parameters are keywords, and can be differentiated and swept."""

from .cartpole import cartpole
from .linear import lqr_problem
from .pendulum import pendulum
from .satellite import satellite

__all__ = ["cartpole", "lqr_problem", "pendulum", "satellite"]
