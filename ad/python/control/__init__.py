"""Branches and loops whose conditions may be traced: recording them, and deciding when to unroll instead."""
