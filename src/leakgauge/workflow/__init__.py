"""The one route: read, plan, spend, build, gauge, decide, release, examine."""
