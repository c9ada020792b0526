"""Per-record gradients, their self-check and the optimizer loop."""
