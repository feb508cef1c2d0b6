"""Policy evaluation: windows, then Bellman equations, then the critic."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.critics.boundary import Boundary
from ipijax.critics.rows import Rows
from ipijax.interfaces.fitter import Equations
from ipijax.interfaces.method import Method
from ipijax.interfaces.source import Request
from ipijax.problem.plant import Plant
from ipijax.tracing.compiler import compiled
from ipijax.tracing.types import (
    Parameters,
    Policy,
)


def equations(plant: Plant, method: Method, policy: Policy, rows: Rows) -> Equations:
    """The rows, with the method's constraints and the boundary condition."""
    degrees = method.action_degrees(plant.actions.size)
    boundary = _boundary(plant, method, len(rows.target))
    return Equations(
        rows, method.constraints(policy), boundary, degrees, method.mesh, margins=plant.constraints
    )


@compiled
def fit_critic(
    plant: Plant, method: Method, policy: Policy, prepared: PyTree, guess: Parameters
) -> PyTree:
    """The critic of a policy, to be reported: without viscosity or continuation."""
    method, request = for_report(method), Request(policy, guess, jnp.array(0), jnp.array(True))
    rows = method.plan.source.supply(plant, method, prepared, request).rows
    asked = equations(plant, method, policy, rows)
    return method.plan.fitter.fit(method.basis, asked, guess, jnp.zeros(()))


def for_report(method: Method) -> Method:
    """The method with the windows from which its fitter reports a value."""
    return dataclasses.replace(method, window=method.plan.fitter.reported_window * method.window)


def _boundary(plant: Plant, method: Method, windows: int) -> Rows:
    plan = method.plan
    radii = plan.domain.radius, plan.action_range.radius
    rows = Boundary.at(plan.goal, plant).rows(method.readout, *radii)
    # Each of these rows outweighs all the windows together.
    weight = 10 * np.sqrt(windows) * method.window / method.time_scale
    return dataclasses.replace(rows, weights=weight * rows.weights)
