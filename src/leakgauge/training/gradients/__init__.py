"""Each unit's gradient, by the fast path or the exact one."""
