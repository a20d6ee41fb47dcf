"""The Linux host: files, inotify, users, systemd and the journal."""
