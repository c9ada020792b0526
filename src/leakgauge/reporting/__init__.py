"""Stored results, and their rendering as text and HTML."""
