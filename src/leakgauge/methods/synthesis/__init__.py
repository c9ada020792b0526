"""Synthetic records from a language model that noised statistics steer."""
