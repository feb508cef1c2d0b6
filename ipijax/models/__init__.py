"""Models of a plant from its logs, and the verdict that an ensemble of them gives."""
