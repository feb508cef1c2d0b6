"""Reading logs, saving solutions and exporting controllers."""
