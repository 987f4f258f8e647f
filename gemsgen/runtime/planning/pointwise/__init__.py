"""Plans the schedules that visit each element once: `linear`, `tiled` and `listed`."""
