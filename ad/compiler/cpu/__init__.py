"""The CPU target: its schedule, its C, and the runtime that builds and calls that."""
