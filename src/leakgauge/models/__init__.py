"""Hugging Face causal language models: load, encode, batch and score."""
