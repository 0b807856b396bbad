model:
  _component_: torchtune.models.llama2.llama2
  vocab_size: 19
  num_layers: 1
  num_heads: 2
  num_kv_heads: 1
  embed_dim: 8
  intermediate_dim: 12
  max_seq_len: 32
  norm_eps: 1.0e-05
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: /tmp/tmpljc0zzrz/base
  checkpoint_files:
  - model.safetensors
  model_type: LLAMA2
  output_dir: /tmp/tmpljc0zzrz/run
tokenizer:
  _component_: tests.trainers.make_torchtune.tokenizer
dataset:
  _component_: tests.trainers.make_torchtune.dataset
optimizer:
  _component_: torch.optim.AdamW
  lr: 0.05
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 5
loss:
  _component_: torchtune.modules.loss.CEWithChunkedOutputLoss
metric_logger:
  _component_: torchtune.training.metric_logging.StdoutLogger
device: cpu
dtype: fp32
seed: 0
shuffle: false
compile: false
epochs: 3
batch_size: 2
max_steps_per_epoch: null
optimizer_in_bwd: true
gradient_accumulation_steps: 1
enable_activation_checkpointing: true
output_dir: /tmp/tmpljc0zzrz/run
resume_from_checkpoint: false
