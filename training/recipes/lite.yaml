# The shipped `natural` and `vivid` looks. docs/model-card.md gives the command.
format: 4
data:
  - look: natural  # LSUI
  - look: vivid  # UIEB
preset: lite
model:
  shared_stretch: true
steps: 25000
validate_every: 1000
patience: null
batch: 24
optimizer: muon
learning_rate: 0.0025
weight_decay: 0.15
schedule: linear
tiles: 12
tile: 4
loss:
  charbonnier: 1.0
  log_mse: 0.1
  structure: 0.6
  physical: 0.05
  roughness: 0.2
  red: 1.0
  steady: 1.0
twins:
  share: 0.17
augment:
  resized: 0.35
  crop: 0.3
  crop_min: 0.6
  upside_down: 0.2
  jitter: 0.35
  brightness: 0.08
  colour: 0.04
  clear: 0.02
  synthetic: 0.04
  partial: 0.08
  featureless: 0.02
  equipment: 0.06
  grey_bodies: 0.1
  overlaid: 0.05
  starved: 0.02
  stretched: 0.1
# LSUI's small pairs are EUVP's, degraded by a model that acts locally and keeps the brightness. So they bear any framing,
# and no jitter. The other references were made from the whole frame's histogram, which a crop changes.
augment_small:
  crop: 0.9
  crop_min: 0.5
  upside_down: 0.5
  transposed: 0.5
  recoloured: 0.4
  jitter: 0.0
  partial: 0.0
  synthetic: 0.03
  equipment: 0.03
  stretched: 0.06
