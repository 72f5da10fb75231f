"""Finding, describing, publishing and restoring checkpoints."""
