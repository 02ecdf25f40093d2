"""The state machine: commands go in through `Fleet`, and change records come out.

Each folder has one subject. A file beside them is shared by several, or else would make an import circle
in its subject's folder: `state.py` imports `tenants/`, and `services/` imports `workloads/`.
"""
