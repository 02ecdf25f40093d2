"""Fleets and workloads as files: YAML, JSON, CSV, TSV, and the output of kubectl."""

from typing import TYPE_CHECKING

from moorage.model import lazy as _lazy

if TYPE_CHECKING:
    from moorage.formats.applied_file import read_applied
    from moorage.formats.fleet_file import read_fleet, write_fleet
    from moorage.formats.workloads_file import read_workloads
else:
    __getattr__ = _lazy.exports(
        __name__,
        read_applied="applied_file",
        read_fleet="fleet_file",
        write_fleet="fleet_file",
        read_workloads="workloads_file",
    )

__all__ = ["read_applied", "read_fleet", "read_workloads", "write_fleet"]
