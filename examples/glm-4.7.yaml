# GLM-4.7 on 64 nodes of 8 H100s. Its 92 layers are 10 on the first and the last stage, and 12 on the others.
preset: glm-4.7

data_path: data/web
split: 9999,1
eval_interval: 1000
eval_iters: 2

tp: 4
pp: 8
ep: 16
expert_tensor_parallel_size: 1
decoder_first_pipeline_num_layers: 10
decoder_last_pipeline_num_layers: 10
micro_batch_size: 1
global_batch_size: 4096
train_iters: 100000

save: runs/glm-4.7
save_interval: 250
keep_last: 3

launch:
  nodes: 64
  devices: 8
  time: 1-00:00:00
