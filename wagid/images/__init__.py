"""Pulling, keeping and publishing Wasm images."""
