"""What `moorage demo --live` pretends: machines, their runtime, workers and callers."""
