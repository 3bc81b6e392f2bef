"""save and load: trees in safetensors files, their encoding, and checking them against a template."""
