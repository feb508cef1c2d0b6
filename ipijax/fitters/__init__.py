"""From Bellman residuals to the critic's weights."""
