"""What a run optimises. Each objective owns its keywords, checks, batches, loss, log line and side processes."""
