"""The search: propose a candidate, run it, and keep the best closed loop."""
