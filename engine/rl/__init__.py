"""GSPO: reinforcement learning on the pretraining loop, which gets its batches from rollouts."""
