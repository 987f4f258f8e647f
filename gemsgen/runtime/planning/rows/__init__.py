"""Plans the schedule `rows`, in which a program makes passes over whole rows."""
