"""Pod IPs, and the sockets that pods listen on."""
