"""Ready problems. Their physical parameters are keywords, and can be differentiated and swept."""

from ipijax.systems.acrobot import acrobot
from ipijax.systems.cartpole import cartpole
from ipijax.systems.linear import lqr_problem
from ipijax.systems.pendulum import pendulum
from ipijax.systems.quadrotor import quadrotor
from ipijax.systems.reactor import reactor
from ipijax.systems.satellite import satellite

__all__ = ["acrobot", "cartpole", "lqr_problem", "pendulum", "quadrotor", "reactor", "satellite"]
