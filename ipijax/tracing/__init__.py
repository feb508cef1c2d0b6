"""JAX plumbing: traced functions, compiling, arrays and devices. It knows nothing of control."""
