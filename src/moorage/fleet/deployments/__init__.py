"""Deployments: replicas that are kept running, updated and scaled."""
