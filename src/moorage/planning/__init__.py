"""Plans: searches on a copy of a fleet, which end by a deadline with the best answer so far."""
