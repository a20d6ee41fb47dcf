"""Real parts, and helpers, that tests and benchmarks share."""
