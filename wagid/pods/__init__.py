"""Pods: where they come from, the state machine that runs them, and the status that it reports."""
