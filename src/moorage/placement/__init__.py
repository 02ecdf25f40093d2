"""Which node gets a workload. `engine` is the way in; `filters` has the rules, in their order."""
