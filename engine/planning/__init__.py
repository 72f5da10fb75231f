"""What a run will need, worked out from its keywords. Imports no torch."""
