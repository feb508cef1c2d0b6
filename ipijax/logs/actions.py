"""How the critic depends on the action, and how much of that the reward already tells.

The advantage is R(x, u) + ∇v·f(x, u) up to a term in x. If the plant is affine in the action, all
its curvature in u is the reward's, which is known. IAPI and IQPI then fit only the slope: that
takes far fewer weights, and works with inputs that switch between two levels.
"""

import itertools
from typing import Any, cast

import jax
import numpy as np

from ipijax.critics import Basis
from ipijax.interfaces.method import Method
from ipijax.logs.scales import embedded
from ipijax.logs.steps import Steps
from ipijax.methods.action_dependent import ActionDependent
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import scatter
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.linalg import ridged_solve
from ipijax.tracing.types import (
    Array,
)

_MOST_TERMS = 32
_solved = compiled_with(light=True)(ridged_solve)


def action_degree(plant: Plant, affine: bool) -> int:
    """A degree that holds the reward, or if the plant may bend in the action that too."""
    m = plant.actions.size
    if affine:
        return 2 if plant.reward.formula.degree(1) <= 2 else 8 if m == 1 else 4
    return 4 if m <= 2 else 2


def is_confined(method: Method) -> bool:
    """Whether the policy picks its actions from the action range only."""
    learner = cast(ActionDependent, method)
    exact = method.fits_actions and learner.optimizer is None
    return exact and learner.action_basis.polynomial_degree > 2


def logged_range(steps: Steps) -> Box:
    """The range of the logged actions, widened where one is constant."""
    low, high = steps.u.min(axis=(0, 1)), steps.u.max(axis=(0, 1))
    still = high - low <= 1e-12 * np.abs(high)
    return Box(low - still * (1 + np.abs(low)), high + still * (1 + np.abs(high)))


def explored_range(plant: Plant, method: Method, steps: Steps, affine: bool) -> Box:
    """The logged actions' range; for a confined policy, with the limits that are within reach."""
    logged = logged_range(steps)
    low, high = logged.low, logged.high
    if is_confined(method):
        reach = (high - low) * (1.0 if affine else 0.1)
        low, high = (
            np.clip(plant.actions.low, low - reach, low),
            np.clip(plant.actions.high, high, high + reach),
        )
    return Box(low, high)


def known_part(
    plant: Plant, method: Method, states: np.ndarray, affine: bool
) -> tuple[np.ndarray, ...]:
    """`Instruments`' ``known``, ``constant`` and ``idle``, and which outputs are left to fit."""
    outputs, action_range = len(method.action_degrees(plant.actions.size)), method.plan.action_range
    known, idle = np.zeros((method.basis.count, outputs)), np.zeros(outputs)
    fitted = np.ones(outputs, bool)
    features = np.asarray(_features(method.basis, states))
    gram = features.T @ features
    constant = np.asarray(_solved(gram, features.sum(0)))
    if not method.fits_actions:
        return known, constant, idle, fitted
    method = cast(ActionDependent, method)
    count = method.action_basis.count
    shares = (1 - np.cos(np.pi * scatter(max(64, 4 * count), action_range.size))) / 2
    actions = action_range.at(shares)
    inverse = np.linalg.pinv(np.asarray(_features(method.action_basis, actions)))
    polynomial = method.action_basis.polynomial_degree < np.inf
    if outputs > count:
        idle[1:] = np.eye(count)[0] if polynomial else inverse.sum(1)
        fitted[1] = not polynomial
    if affine and polynomial:
        bent = np.array(method.action_basis.degrees) >= 2
        rewards = np.nan_to_num(np.asarray(_rewards(plant, states, actions)))
        curvature = (
            (rewards - rewards.mean(1, keepdims=True)) @ inverse[bent].T / float(method.gain)
        )
        columns, mean = outputs - count + np.flatnonzero(bent), curvature.mean(0)
        varying = np.asarray(_solved(gram, features.T @ (curvature - mean)))
        known[:, columns], fitted[columns] = np.outer(constant, mean) + varying, False
    return known, constant, idle, fitted


def action_terms(x: np.ndarray, u: np.ndarray, box: Box, action_range: Box) -> list[np.ndarray]:
    """Terms of first order in the action, and of second and third, times 1 and a few states."""
    u, z = np.asarray(action_range.normalise(u)), embedded(x, box)
    pairs = itertools.combinations_with_replacement(u.T, 2)
    higher = np.column_stack([*(a * b for a, b in pairs), u**3])
    z = np.column_stack([np.ones(len(z)), z])[:, : max(_MOST_TERMS // higher.shape[1], 1)]
    return [(terms[:, :, None] * z[:, None, :]).reshape(len(u), -1) for terms in (u, higher)]


@compiled_with(light=True)
def _features(basis: Basis, points: Array) -> Array:
    return jax.vmap(basis.features)(points)


@compiled_with(light=True)
def _rewards(plant: Plant, states: Array, actions: Any) -> Array:
    return jax.vmap(jax.vmap(plant.reward, (None, 0)), (0, None))(states, actions)
