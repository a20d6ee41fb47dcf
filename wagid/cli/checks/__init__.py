"""What `wagid check` looks at. No check changes anything."""
