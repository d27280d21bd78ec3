"""The YAML presets, and the function that parses every command's line. Nothing here is public."""
