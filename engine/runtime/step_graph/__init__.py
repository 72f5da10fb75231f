"""A CUDA graph of the forward and backward passes: capturing it, checking it, and replaying it in a step."""
