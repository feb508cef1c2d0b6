"""Reading log files into episodes."""
