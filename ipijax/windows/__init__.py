"""Short stretches of motion, simulated or logged."""
