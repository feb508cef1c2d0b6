"""What the user states, and the traced form of it that the compiled core reads."""
