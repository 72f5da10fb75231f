"""Group Sequence Policy Optimization: reinforcement learning on the model's own responses."""
