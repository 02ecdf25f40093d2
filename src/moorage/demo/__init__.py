"""What `moorage demo` pretends: machines, their runtime, workers and callers."""
