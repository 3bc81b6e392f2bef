"""Schedules steps as loop IR for a GPU: grid-wide launches, and the work of one thread group."""
