"""Kept in the source, which must also run where it is not installed."""

VERSION = "0.5.0.dev0"
