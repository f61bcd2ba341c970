format: 2
data:
- path: LSUI
  reference:
  look: natural
  repeat: 1
  splits:
- path: UIEB
  reference:
  look: vivid
  repeat: 1
  splits:
detection:
preset: lite
model: {}
ablation: all
weights:
seed: 0
epochs: 200
steps: 15000
batch: 24
optimizer: muon
learning_rate: 0.0025
weight_decay: 0.15
schedule: linear
warmup: 100
patience:
validate_every: 1000
checkpoint_every: 200
tiles: 12
tile: 4
loss:
  charbonnier: 1.0
  lpips: 0.0
  physical: 0.05
  log_mse: 0.1
  structure: 0.6
  roughness: 0.2
augment:
  resized: 0.35
  crop: 0.3
  crop_min: 0.6
  flip: 0.5
  upside_down: 0.2
  transposed: 0.0
  recoloured: 0.0
  jitter: 0.35
  brightness: 0.08
  colour: 0.04
  clear: 0.02
  synthetic: 0.06
  partial: 0.08
  featureless: 0.02
  starved: 0.0
  animals: 0.11
  stretched: 0.1
augment_small:
  crop: 0.9
  crop_min: 0.5
  upside_down: 0.5
  transposed: 0.5
  recoloured: 0.4
  jitter: 0.0
  partial: 0.0
  synthetic: 0.03
  animals: 0.04
  stretched: 0.06
skip_bad_files: false
cache_gb: 6.0
workers:
accelerator: auto
devices: 1
nodes: 1
precision: auto
