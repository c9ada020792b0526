"""leakgauge inside a user's own training script."""
