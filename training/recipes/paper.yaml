# The paper's protocol. The learning rate, weight decay, loss weights and amounts of augmentation are our choices.
format: 4
data:
  - look: natural
preset: paper
epochs: 200
patience: 10
batch: 16
optimizer: adamw
learning_rate: 0.0002
weight_decay: 0.01
schedule: cosine
tiles: 1
tile: 256
loss:
  charbonnier: 1.0
  lpips: 0.1
  physical: 0.1
  mask: 0.0
augment:
  crop: 1.0
  crop_min: 0.7
  flip: 0.5
  jitter: 1.0
  brightness: 0.02
