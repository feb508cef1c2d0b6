"""Motion under the model: ODE solvers, closed loops and the trajectory optimiser."""
