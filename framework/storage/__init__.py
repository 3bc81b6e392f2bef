"""Trees and runs in files: save, load and the format."""
