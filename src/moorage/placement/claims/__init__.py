"""Volumes and devices that workloads claim one by one, and the volumes that nodes have attached."""
