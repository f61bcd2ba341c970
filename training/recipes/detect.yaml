# Adds a `detect` look to the weights, fitted to one detector. Give a labelled data set with --data.
format: 4
detection:
  model: shipped
  whole: false
weights: shipped
steps: 200
validate_every: 50
patience: null
batch: 8
learning_rate: 0.03
schedule: linear
warmup: 10
