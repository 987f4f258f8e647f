"""Plans the schedules `scanned` and `ranked`, whose results depend on the order of a row."""
