"""The side of the engine that faces the device: its programs, their inputs and their state."""
