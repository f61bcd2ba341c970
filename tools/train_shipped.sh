#!/usr/bin/env bash
# Trains the shipped weights from those of release 0.6.0, on one CPU core, as OUTPUT/clear.safetensors and
# OUTPUT/lite/best.safetensors.
# usage: tools/train_shipped.sh AIR_PHOTOS BSDS500 LSUI UIEB OUTPUT
set -euo pipefail
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
tools=$(dirname "$0")
weights=$tools/../phys_mamba_ros/weights
output=$5
train_clear=(phys-mamba train clear --data "$1" --data "$2/train" --data "$2/val" data.1.use=photos data.2.use=photos
  batch=24 reuse=6 tiles=8 checkpoint_every=500)

"${train_clear[@]}" --output "$output/base" warm_start="$weights/clear-0.6.0.safetensors" model.smooth_ambient=false \
  steps=7500 validate_every=7500 learning_rate=0.0007 augment.grey_bodies=0

# The first of these keeps more red objects, and the second keeps grey animals greyer.
finish=(warm_start="$output/base/best.safetensors" steps=700 validate_every=700 warmup=20 learning_rate=0.0003
  augment.equipment=0.1 loss.steady=1)
"${train_clear[@]}" --output "$output/red" "${finish[@]}" seed=1 augment.grey_bodies=0.4 \
  loss.probe=1.4 loss.brown=3 loss.clipping=1.1
"${train_clear[@]}" --output "$output/grey" "${finish[@]}" seed=3 augment.grey_bodies=0.35 \
  loss.probe=1.6 loss.brown=4 loss.clipping=1.3 loss.red=2.5 loss.contrast=9
python "$tools/blend_weights.py" "$output"/{red,grey}/best.safetensors 0.5 "$output/mean.safetensors"
# A tenth of the initial weights makes the correction more even, which calibration needs.
python "$tools/blend_weights.py" "$weights/clear-0.6.0.safetensors" "$output/mean.safetensors" 0.9 "$output/clear.safetensors"

phys-mamba train lite --data "$3" --data "$4" --output "$output/lite" warm_start="$weights/lite-0.6.0.safetensors" \
  steps=1200 validate_every=1200 batch=16 learning_rate=0.0003 warmup=30 loss.red=3 loss.probe=0.6 twins.share=0.125
