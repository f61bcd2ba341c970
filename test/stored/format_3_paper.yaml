format: 3
data:
- path: EUVP
  reference:
  use: pairs
  look: natural
  repeat: 1
  splits:
detection:
preset: paper
model: {}
ablation: all
weights:
warm_start:
seed: 0
epochs: 200
steps:
batch: 16
optimizer: adamw
learning_rate: 0.0002
weight_decay: 0.01
schedule: cosine
warmup: 100
patience: 10
validate_every:
checkpoint_every: 200
tiles: 1
tile: 256
loss:
  charbonnier: 1.0
  lpips: 0.1
  physical: 0.1
  log_mse: 0.0
  structure: 0.0
  roughness: 0.0
  contrast: 0.0
  hue: 0.0
  red: 0.0
  water: 0.0
  mask: 0.0
  steady: 0.0
twins:
  share: 0.0
  cropped: 0.0
augment:
  resized: 0.0
  crop: 1.0
  crop_min: 0.7
  flip: 0.5
  upside_down: 0.0
  transposed: 0.0
  recoloured: 0.0
  jitter: 1.0
  brightness: 0.1
  colour: 0.0
  clear: 0.0
  synthetic: 0.0
  partial: 0.0
  featureless: 0.0
  starved: 0.0
  equipment: 0.0
  overlaid: 0.0
  stretched: 0.0
augment_small: {}
skip_bad_files: false
cache_gb: 6.0
workers:
accelerator: auto
devices: 1
nodes: 1
precision: auto
