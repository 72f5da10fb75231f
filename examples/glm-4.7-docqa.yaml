# GSPO on GLM-4.7: 4 nodes of 8 B300s train, and a fifth generates.
#   python examples/docqa.py data/docqa.jsonl
#   pretrain-engine plan examples/glm-4.7-docqa.yaml --device b300
#   pretrain-engine launch examples/glm-4.7-docqa.yaml --slurm
engine: gspo
preset: glm-4.7 # lets `plan` size it without the hub
pretrained_checkpoint: zai-org/GLM-4.7

prompts: data/docqa.jsonl
reward_fn: docqa.py:exact_answer
num_rollout: 3000
rollout_batch_size: 64
n_samples_per_prompt: 8
rollout_max_response_len: 2048
rollout_timeout_minutes: 60
seq_length: 32768
lr: 1e-6

tp: 8
pp: 2
ep: 8
expert_tensor_parallel_size: 1
optimizer_cpu_offload: true
recompute_granularity: full
micro_batch_size: 1
global_batch_size: 128

save: runs/glm-4.7-docqa
save_interval: 40 # steps, which are 10 rollouts
keep_last: 2

launch:
  nodes: 4
  devices: 8
  rollout_devices: 8
  time: 1-00:00:00
