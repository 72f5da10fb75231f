"""The device, the ranks, Megatron's start and teardown, and every patch to Megatron."""
