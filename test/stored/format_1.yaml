format: 1
data:
- path: LSUI
  reference:
  look: natural
  repeat: 1
  splits: training/splits/lsui_
- path: UIEB
  reference:
  look: vivid
  repeat: 2
  splits:
preset: lite
model: {}
ablation: all
weights:
seed: 0
epochs: 200
steps: 14000
batch: 24
optimizer: muon
learning_rate: 0.0025
weight_decay: 0.1
schedule: linear
warmup: 100
patience:
validate_every: 500
checkpoint_every: 200
tiles: 12
tile: 4
loss:
  charbonnier: 1.0
  lpips: 0.0
  physical: 0.05
  log_mse: 0.1
  structure: 0.3
  roughness: 0.2
augment:
  resized: 0.35
  crop: 0.75
  crop_min: 0.6
  flip: 0.5
  upside_down: 0.1
  jitter: 0.35
  brightness: 0.08
  colour: 0.04
  clear: 0.03
  synthetic: 0.07
  partial: 0.08
  featureless: 0.01
  animals: 0.07
skip_bad_files: false
cache_gb: 6.0
workers:
accelerator: auto
devices: 1
nodes: 1
precision: auto
