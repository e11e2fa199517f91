# Checks that everything runs: tiny synthetic tensors, no network. Its numbers settle nothing.
model: synthetic
size: 128
repeats: 3
layers: 3
tokens: 32
draws: 8
rows: 8
depths: [128, 1024, 4096]
04_accumulators:
  gradient_tokens: 512
  gradient_layers: 3
05_inference:
  tokens: 96
  context: 24
  targets: [448]
  schemes: [nvfp4]
  groupings: all
  gpus: [hopper]
  workers: 1
06_training:
  arms: [nvfp4-2d, nvfp4-1d]
  steps: 4
  seeds: 2
  width: 32
  depth: 1
  context: 16
  batch: 4
  warm_steps: 4
  workers: 1
07_embedding_lookup:
  table_rows: [64, 512]
  width: 256
  batches: [1, 4]
  quality_rows: 64
08_check_kernel:
  grid_seeds: 0
10_speed:
  peers: [mmaemu, torchao]
  size: 128
  largest: 256
  longest: 4096
  rounds: 2
  cold_starts: 0
11_mismatch:
  steps: 4
  seeds: 2
  width: 32
  depth: 1
  context: 16
  batch: 4
  warm_steps: 4
  workers: 1
12_attention:
  lengths: [128, 1024]
  head_size: 16
  intervals: [192]
  real_keys: 192
  layers: 2
  tokens: 48
  context: 16
  workers: 1
13_choose_precision:
  tokens: 96
  context: 24
  schemes: [nvfp4, nvfp4a16, fp8-dynamic]
  recipes: [nvidia-nvfp4, tetrajet-v2]
  other_budgets: [0.3]
  kv_caches: ["fp8-kv-cache [kv].scale=1"]
  draws: 2
  workers: 1
14_backward_weight:
  steps: 4
  seeds: 2
  width: 32
  depth: 1
  context: 16
  batch: 4
  warm_steps: 4
  workers: 1
17_own_loop:
  steps: 3
  seeds: 2
  workers: 1
