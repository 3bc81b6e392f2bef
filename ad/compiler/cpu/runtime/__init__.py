"""From text to a running function on the CPU: building, caching, loading, and what it calls back."""
