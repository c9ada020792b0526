"""Audits of models and text that were made anywhere."""
