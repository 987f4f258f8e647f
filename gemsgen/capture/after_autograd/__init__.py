"""Changes to the graphs of ATen ops that AOTAutograd makes, and the ways to run those graphs."""
