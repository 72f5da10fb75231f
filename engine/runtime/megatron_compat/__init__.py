"""Every change to Megatron's or torch's behaviour. Each gives its reason, and ends with the run."""
