"""Saving solutions and exporting controllers."""
