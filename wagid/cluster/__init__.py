"""Everything that talks to the API server: credentials, watches, the Node, Events and joining."""
