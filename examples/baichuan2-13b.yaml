# Baichuan2 13B on 16 nodes of 8 H100s, with a blend, the best checkpoints kept, and Weights & Biases.
preset: baichuan2-13b

data_path:
  data/web-zh: .45
  data/web-en: .45
  data/code: .0667
  data/books: .0333
split: 99990,8,2
eval_interval: 2000
eval_iters: 10

tp: 2
pp: 2
micro_batch_size: 1
global_batch_size: 2048
train_iters: 300000

save: runs/baichuan2-13b
save_interval: 2000
keep_best: 5
keep_last: 2
wandb_project: baichuan2
wandb_exp_name: 13b

launch:
  nodes: 16
  devices: 8
  time: 6-00:00:00
