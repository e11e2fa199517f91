# Narrower intervals: more repeats, layers, tokens and draws.
repeats: 16
tokens: 1024
03_requantization:
  layers: 28
  repeats: 8
  tokens: 512
  draws: 32
04_accumulators:
  depths: [512, 2048, 8192, 32768]
05_inference:
  tokens: 768
06_training:
  arms: # the published ones, and the variants that their papers compare
    - nvfp4-2d
    - mosaic
    - quartet-2
    - tetrajet-v2
    - tetrajet-v2 *.source=original
    - tetrajet-v2 *_w.outer_block=none *_w.block=16x16
    - mxfp4-2d
    - mxfp4-1d
    - mxfp4-requant
    - mxfp4-requant-sr
    - tetrajet
    - tetrajet *.source=original
07_embedding_lookup:
  repeats: 5
  quality_rows: 32768
08_check_kernel:
  depth: 8192
10_speed:
  rounds: 5
  cold_starts: 1
12_attention:
  repeats: 4
15_tensor_cores:
  repeats: 8
16_attention_formats:
  tokens: 768
