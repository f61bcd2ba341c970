#!/usr/bin/env bash
# Trains each ablation for the same few steps, in OUTPUT/NAME, and prints its validation PSNR.
# usage: tools/ablations.sh euvp EUVP/Paired OUTPUT [name=value ...]
#        tools/ablations.sh clear AIR_PHOTOS OUTPUT [name=value ...]
set -euo pipefail
[[ $# -ge 3 && $1 =~ ^(euvp|clear)$ ]] || { sed -n '3,4s/^# //p' "$0" >&2; exit 2; }
recipe=$1
data=$2
output=$3
overrides=("${@:4}")
if [[ $recipe == euvp ]]; then
  # The refinement head is left out, since it is the same in every variant and would double the cost.
  settings=(data.0.splits="$(realpath "$(dirname "$0")/../training/splits")/euvp_" "model.refinement=[]" tile=4)
  settings+=(steps=400 validate_every=400)
else
  settings=(steps=500 validate_every=500 reuse=4 twins.share=0)
fi

train_ablation() {
  phys-mamba train "$recipe" --data "$data" --output "$output/$1" \
    batch=16 tiles=8 warmup=50 "${settings[@]}" "${@:2}" "${overrides[@]}"
}

if [[ $recipe == euvp ]]; then
  for seed in 0 1; do
    for name in no_physics embedding_only csfm_only full_modulation all; do
      train_ablation "${name}_seed_$seed" ablation="$name" seed="$seed"
    done
  done
else
  for name in all no_physics embedding_only csfm_only full_modulation delta_only b_only c_only physical_loss_only; do
    train_ablation "$name" ablation="$name"
  done
  train_ablation all_seed_1 seed=1
  train_ablation unsupervised loss.water=0
  train_ablation free_grid model.optics=false
fi
