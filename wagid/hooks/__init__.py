"""Finds plugins, built in, installed or dropped in, and calls their hooks."""
