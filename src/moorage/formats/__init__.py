"""Fleets and workloads as files: YAML, JSON, CSV, TSV, and the output of kubectl."""

from moorage.formats.applied_file import read_applied
from moorage.formats.fleet_file import read_fleet, write_fleet
from moorage.formats.workloads_file import read_workloads

__all__ = ["read_applied", "read_fleet", "read_workloads", "write_fleet"]
