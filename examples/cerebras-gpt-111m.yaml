# Cerebras-GPT 111M on one GPU, for 20 tokens a parameter. The data may be a folder of the Model Zoo's .h5 files.
preset: cerebras-gpt-111m

data_path: data/pile/train
valid_data_path: data/pile/val
eval_interval: 1000
eval_iters: 20

micro_batch_size: 30
global_batch_size: 120
train_iters: 9037
lr_warmup_iters: 1525

save: runs/cerebras-gpt-111m
save_interval: 1000

launch:
  devices: 1
