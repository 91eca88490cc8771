"""A seeded search for slow paths, among calls that nobody has tuned."""
