"""From a critic to the next policy."""
