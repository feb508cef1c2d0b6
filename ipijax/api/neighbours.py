"""A policy as a system of python-control, which is an optional extra."""

from typing import Any

import numpy as np

from ipijax.tracing.function import StateFunction
from ipijax.tracing.types import Numbers


def to_control(policy: StateFunction, sample_time: float | None, **naming: Any) -> Any:
    """See `ipijax.Solution.to_control`."""
    try:
        import control
    except ImportError:
        raise ImportError(
            'to_control needs python-control: pip install "ipijax[control]".'
        ) from None
    n, ranges = policy.states, policy.ranges

    def output(t: float, _: Numbers, inputs: np.ndarray, params: Any) -> np.ndarray:
        # python-control first tries inputs of zero, and a solver may overstep the horizon.
        values = () if ranges is None else np.clip(inputs[n:], ranges.low, ranges.high)
        time = None if policy.horizon is None else np.clip(t, 0, policy.horizon)
        given = dict(zip(policy.parameters, values, strict=True))
        return np.asarray(policy(inputs[:n], t=time, **given))

    signals = {
        "inputs": [f"x[{k}]" for k in range(n)] + [*policy.parameters],
        "outputs": [f"u[{k}]" for k in range(len(policy(np.zeros(n))))],
        "dt": sample_time or 0,
    }
    return control.NonlinearIOSystem(None, output, **signals | naming)
