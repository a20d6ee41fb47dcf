"""Plugins that ship with wagid. They register like any other, and the core imports none of them."""
