"""Benchmarks. Each part compares things within one run, so read its figures as ratios."""
