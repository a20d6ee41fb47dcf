"""The request path: HTTP, routes, CGI and outbound HTTP, in unprivileged worker processes."""
