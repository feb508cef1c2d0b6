"""The ready systems again, in CasADi's symbols: the dynamics and the reward."""

from typing import Any

import casadi
import numpy as np


def pendulum(x: Any, u: Any) -> tuple[Any, Any]:
    penalty = sum(12.5 * (1 + side * u / 5) * casadi.log(1 + side * u / 5) for side in (1, -1))
    turn = 9.8 * casadi.sin(x[0]) - 0.01 * x[1] - u * casadi.cos(x[0])
    return casadi.vertcat(x[1], turn), 100 * casadi.cos(x[0]) - penalty


def cartpole(x: Any, u: Any) -> tuple[Any, Any]:
    sin, cos = casadi.sin(x[1]), casadi.cos(x[1])
    push = (u + 0.05 * x[3] ** 2 * sin) / 1.1
    turn = (9.8 * sin - push * cos) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    cost = 10 * (1 - cos) + x[0] ** 2 + 0.1 * casadi.sumsqr(x[2:]) + 0.05 * u**2
    return casadi.vertcat(x[2:], push - 0.05 * turn * cos / 1.1, turn), -cost


def satellite(x: Any, u: Any) -> tuple[Any, Any]:
    q, rate, inertia = x[:4], x[4:], casadi.DM([0.1029, 0.1263, 0.0292])
    product = casadi.vertcat(-casadi.dot(q[1:], rate), q[0] * rate + casadi.cross(q[1:], rate))
    turn = (casadi.cross(inertia * rate, rate) + u) / inertia
    slope = casadi.vertcat(product / 2 - (casadi.sumsqr(q) - 1) * q, turn)
    return slope, -2 * casadi.sumsqr(x - np.eye(7)[0]) - casadi.sumsqr(u)


def masses(x: Any, u: Any) -> tuple[Any, Any]:
    q, padded = x[:6], casadi.vertcat(0, x[:6], 0)
    force = -3 * q - q**3 - 0.1 * x[6:] + padded[:6] + padded[2:] + u
    return casadi.vertcat(x[6:], force), -casadi.sumsqr(x) - casadi.sumsqr(u)


def acrobot(x: Any, u: Any) -> tuple[Any, Any]:
    sin, cos, tip = casadi.sin(x[1]), casadi.cos(x[1]), 4.905 * casadi.sin(x[0] + x[1])
    inertia = casadi.blockcat([[5 / 3 + cos, 1 / 3 + cos / 2], [1 / 3 + cos / 2, 1 / 3]])
    shoulder = 14.715 * casadi.sin(x[0]) + sin * x[3] * (x[2] + x[3] / 2)
    torques = tip + casadi.vertcat(shoulder, u - sin * x[2] ** 2 / 2) - 0.1 * x[2:]
    height = casadi.cos(x[0]) + casadi.cos(x[0] + x[1])
    reward = 10 * (height - 2) - 0.1 * casadi.sumsqr(x[2:]) - 0.05 * u**2
    return casadi.vertcat(x[2:], casadi.inv(inertia) @ torques), reward


def quadrotor(x: Any, u: Any) -> tuple[Any, Any]:
    sin, cos, rates = casadi.sin(x[3:6]), casadi.cos(x[3:6]), x[9:]
    inertia, yaw = (
        casadi.DM([0.005, 0.005, 0.009]),
        (sin[0] * rates[1] + cos[0] * rates[2]) / cos[1],
    )
    angles = rates[0] + sin[1] * yaw, cos[0] * rates[1] - sin[0] * rates[2], yaw
    ahead = cos[0] * sin[1]
    up = cos[2] * ahead + sin[2] * sin[0], sin[2] * ahead - cos[2] * sin[0], cos[0] * cos[1]
    push = 2 * casadi.sum1(u) * casadi.vertcat(*up) - casadi.DM([0, 0, 9.81])
    mixing = casadi.DM([[0, 7, 0, -7], [-7, 0, 7, 0], [1, -1, 1, -1]]) / 40
    spin = (mixing @ u - casadi.cross(rates, inertia * rates)) / inertia
    cost = casadi.dot(np.repeat([4, 2, 0.5, 0.05], 3), x**2) + casadi.sumsqr(u - 1.22625)
    return casadi.vertcat(x[6:9], *angles, push, spin), -cost
