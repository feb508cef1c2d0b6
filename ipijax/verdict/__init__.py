"""Judging an answer by evidence that the fit did not use."""
