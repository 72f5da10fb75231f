# A small Llama on 2 CPU processes, with the tokenizer and the data that `pretrain-engine demo` leaves.
preset: llama3.2-1b
num_layers: 2
hidden_size: 128
ffn_hidden_size: 384
num_attention_heads: 4
seq_length: 128

tokenizer_model: runs/demo/tokenizer
data_path: runs/demo/data/train
valid_data_path: runs/demo/data/valid

micro_batch_size: 8
global_batch_size: 16
train_iters: 300
lr: 3e-3

save: runs/recipe
save_interval: 50

launch:
  devices: 2
  env:
    CUDA_VISIBLE_DEVICES: ""
