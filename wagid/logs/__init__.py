"""Pod logs as files, in the journal and on a terminal, and the daemon's own log."""
