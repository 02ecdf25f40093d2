"""The commands for deployments."""
