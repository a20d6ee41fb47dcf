"""Wiring only: one module for each part of the node, and `main` to start them in order."""
