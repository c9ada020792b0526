"""Membership attacks and the statistics that turn their scores into estimates."""
