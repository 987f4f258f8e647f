"""A generated package as a whole: its files, its manifest, and its folder on disk."""
