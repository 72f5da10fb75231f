# Llama 3 8B on 4 nodes of 8 H100s, for 210 billion tokens. Add te_fp8=True for FP8.
#   pretrain-engine plan examples/llama3-8b.yaml
#   pretrain-engine launch examples/llama3-8b.yaml --slurm launch.partition=gpu
preset: llama3-8b
bf16: true
te_fp8: false

data_path: data/web
valid_data_path:
  web: data/web-valid
  wiki: data/wiki-valid
eval_interval: 1000
eval_iters: 8

tp: 2
micro_batch_size: 1
global_batch_size: 512
train_iters: 50000
lr: 3e-4

save: runs/llama3-8b
save_interval: 500
keep_last: 3

launch:
  nodes: 4
  devices: 8
  time: 04:00:00
