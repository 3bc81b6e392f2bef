"""Tracks mutation of the user's variables, containers and plain arrays, so that it can be undone, carried or joined."""
