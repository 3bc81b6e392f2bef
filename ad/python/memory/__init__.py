"""The user's variables, containers and plain arrays, as a trace sees them: what changed, and how to undo that."""
