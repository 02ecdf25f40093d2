"""The state machine: commands go in through `Fleet`, and change records come out."""
