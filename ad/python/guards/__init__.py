"""Guards on what a jitted function reads from outside itself, and code that replays its writes, on every call.

The guard set is one object, built in layers: ``Provenances``, ``Arrays``, ``Containers``, ``DeepReads`` and ``Reads``,
which the hooks call. ``Writes`` generates the code that runs after the compiled function.
"""
