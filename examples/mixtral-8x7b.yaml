# Mixtral 8x7B on 8 nodes of 8 H100s. A node holds one expert a GPU.
preset: mixtral-8x7b

data_path: data/web
split: 999,1
eval_interval: 1000
eval_iters: 8

ep: 8
pp: 4
micro_batch_size: 1
global_batch_size: 1024
train_iters: 100000

save: runs/mixtral-8x7b
save_interval: 500
keep_last: 3

launch:
  nodes: 8
  devices: 8
  time: 1-00:00:00
