"""wagid makes a Linux host a Kubernetes node for WebAssembly."""

__version__ = "0.1.0"
