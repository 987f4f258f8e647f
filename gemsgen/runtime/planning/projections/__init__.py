"""Plans a call that has a matmul, whose result exists one block of rows at a time."""
