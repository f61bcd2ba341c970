# Adapts the shipped weights to a team's own water: phys-mamba train finetune --data PAIRS
format: 4
data:
  - look: null  # The default look of the weights.
weights: shipped
steps: 3000
validate_every: 100
patience: 10
batch: 16
optimizer: muon
learning_rate: 0.0005
weight_decay: 0.01
schedule: linear
warmup: 50
tiles: 12
tile: 4
loss:
  charbonnier: 1.0
  log_mse: 0.1
  structure: 0.3
  physical: 0.0
  roughness: 0.0
augment:
  crop: 0.75
  crop_min: 0.6
  jitter: 0.35
  brightness: 0.08
  colour: 0.04
  clear: 0.03
  featureless: 0.01
  overlaid: 0.1
