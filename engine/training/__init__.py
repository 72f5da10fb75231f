"""The run: set-up, the loop, validation and metrics."""
