#!/usr/bin/env bash
# Trains on EUVP's fixed 7:1:2 split with the paper's three-part loss, then scores the test split and the 515 test samples.
# RECIPE is `paper`, which needs a GPU, or `euvp`, which suits a CPU. The same command resumes.
# usage: tools/euvp_protocol.sh RECIPE EUVP/Paired EUVP/test_samples OUTPUT [name=value ...]
set -euo pipefail
(($# >= 4)) || { sed -n 's/^# usage/usage/p' "$0" >&2; exit 2; }
recipe=$1
paired=$2
test_samples=$3
output=$4
overrides=("${@:5}")
splits=$(realpath "$(dirname "$0")/../training/splits")/euvp_
lpips_pair_count=20

train_stage() {
  phys-mamba train "$recipe" --data "$paired" --output "$output/$1" data.0.splits="$splits" "${@:2}" "${overrides[@]}"
}

# Scores every pair of list $3 in data set $2. LPIPS is slow on a CPU, so it gets an evenly spaced subset.
evaluate_list() {
  local stride=$((($(wc -l < "$3") + lpips_pair_count - 1) / lpips_pair_count))
  local evaluate=(phys-mamba evaluate "$2" --weights "$output/final/best.safetensors" --size 256 --denoise 0 --no-baselines --force)
  awk -v stride="$stride" '(NR - 1) % stride == 0' "$3" > "$output/$1_lpips.txt"
  "${evaluate[@]}" --list "$3" --no-lpips --json "$output/$1.json"
  "${evaluate[@]}" --list "$output/$1_lpips.txt" --json "$output/$1_lpips.json"
}

if [[ $recipe == euvp ]]; then
  train_stage without_lpips
  train_stage final warm_start="$output/without_lpips/best.safetensors" \
    loss.lpips=0.1 tiles=1 tile=32 batch=8 steps=250 learning_rate=0.0003 warmup=20 seed=1
else
  train_stage final
fi
evaluate_list test "$paired" "${splits}test.txt"
LC_ALL=C ls "$test_samples/Inp" > "$output/test_samples.txt"
evaluate_list test_samples "$test_samples" "$output/test_samples.txt"
