"""The file of keys, and what is done to a named key's requests."""
