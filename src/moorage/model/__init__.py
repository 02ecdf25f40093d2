"""The values that every other layer speaks in. Each is checked when built, then frozen."""
