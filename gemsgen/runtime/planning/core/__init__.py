"""What all the schedules share: jobs, the memory that jobs use, and the operands of a launch."""
