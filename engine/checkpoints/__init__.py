"""Writing, publishing, finding, verifying, restoring and retaining checkpoints."""
