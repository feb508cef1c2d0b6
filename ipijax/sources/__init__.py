"""Where the windows of a round come from: simulation, logs, or a search over actions."""
