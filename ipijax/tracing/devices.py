"""Spreading a batch over a mesh of devices. XLA does the scheduling."""

from collections.abc import Callable

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree


def automatic(mesh: Mesh | None) -> Mesh | None:
    """The mesh's devices along one axis whose layout XLA may choose."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, such as jax.make_mesh gives, not {mesh!r}."
        )
    return Mesh(mesh.devices.ravel(), ("batch",), axis_types=(AxisType.Auto,))


def spread(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Ask for every leaf's leading axis to be divided among the devices."""
    return _constrained(tree, mesh, PartitionSpec("batch"))


def gathered(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Ask for every device to hold all of every leaf."""
    return _constrained(tree, mesh, PartitionSpec())


def spread_vmap(function: Callable[..., PyTree], mesh: Mesh | None) -> Callable[..., PyTree]:
    """``vmap``, with each device taking a share of the batch."""
    return lambda *inputs: gathered(spread(jax.vmap(function)(*spread(inputs, mesh)), mesh), mesh)


def _constrained(tree: PyTree, mesh: Mesh | None, layout: PartitionSpec) -> PyTree:
    return (
        tree
        if mesh is None
        else jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, layout))
    )
