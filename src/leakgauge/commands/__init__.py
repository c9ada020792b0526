"""One file for each command, with its own options."""
