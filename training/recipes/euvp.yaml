# A small network with the refinement head, for EUVP on a CPU.
# LPIPS would take most of each step, so tools/euvp_protocol.sh adds it in a short second stage.
format: 4
data:
  - look: natural
preset: lite
model:
  view: 32
  widths: [16, 32, 64]
  blocks: [0, 1, 1]
  masking: false
  stretched: []
  refinement: [32, 32, 32]
steps: 3600
validate_every: 3600
patience: null
batch: 12
optimizer: muon
learning_rate: 0.005
weight_decay: 0.05
schedule: linear
warmup: 50
tiles: 3
tile: 20
loss:
  charbonnier: 1.0
  lpips: 0.0
  physical: 0.1
  mask: 0.0
augment:
  crop: 1.0
  crop_min: 0.7
  flip: 0.5
  jitter: 1.0
  brightness: 0.02
