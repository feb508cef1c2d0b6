"""The choices that a user need not make: scales, samples, room, the basis and the start."""
