"""Ready problems. Their physical parameters are keywords, and can be differentiated and swept."""

from .acrobot import acrobot
from .cartpole import cartpole
from .linear import lqr_problem
from .pendulum import pendulum
from .quadrotor import quadrotor
from .reactor import reactor
from .satellite import satellite

__all__ = ["acrobot", "cartpole", "lqr_problem", "pendulum", "quadrotor", "reactor", "satellite"]
