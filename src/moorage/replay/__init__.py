"""Replays: a trace driven through the real `Fleet`, to compare strategies on it."""
