"""Plans the schedule `scattered`, which adds up the terms that have the same index."""
