"""Attacks that see only synthetic text, and measures of its use."""
