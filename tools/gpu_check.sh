#!/usr/bin/env bash
# Tests every CUDA feature, and ends with a table of agreement with the CPU and of times.
# It needs the package's Python libraries, the `train` extra and pytest, but no ROS, installation or network.
# usage: tools/gpu_check.sh [OUTPUT_DIRECTORY]
set -uo pipefail
output=$(realpath -m "${1:-runs/gpu}")
mkdir -p "$output" && cd "$(dirname "$0")/.." || exit
python3 -c 'import torch; torch.cuda.init()' 2> /dev/null || { echo "PyTorch sees no GPU" >&2; exit 1; }

# The checkout is used as it is, installed or not.
site=$(mktemp -d) && trap 'rm -r "$site"' EXIT
ln -s "$PWD/training" "$site/phys_mamba_training"
export PYTHONPATH=$PWD:$site${PYTHONPATH:+:$PYTHONPATH}

# Most of the time goes into compiling kernels on the CPU, so the jobs run in parallel.
declare -A job_ids
start_job() {
  OMP_NUM_THREADS=2 timeout 200 "${@:2}" > "$output/$1.log" 2>&1 &
  job_ids[$1]=$!
}
pytest=(python3 -m pytest -q --tb=short -p no:cacheprovider)
kernel_filter="not compile and not numba and not plain"
start_job scan_kernels "${pytest[@]}" test/kernels/test_kernels.py -k "scan and $kernel_filter"
start_job frame_kernels "${pytest[@]}" test/kernels/test_kernels.py -k "not scan and $kernel_filter"
start_job runtime "${pytest[@]}" test/runtime/test_cuda.py -k "not (denois or snow or refinement)"
start_job denoising "${pytest[@]}" test/runtime/test_cuda.py -k "denois or snow"
start_job refinement "${pytest[@]}" test/runtime/test_cuda.py -k refinement
start_job training "${pytest[@]}" test/training/test_cuda_training.py -k "not paper"
start_job paper_training "${pytest[@]}" test/training/test_cuda_training.py -k paper
# This run only fills the kernel caches for the timed one, which has the GPU to itself.
start_job warm_up python3 tools/gpu_report.py

status=0
wait "${job_ids[warm_up]}"
unset 'job_ids[warm_up]'
for name in "${!job_ids[@]}"; do
  wait "${job_ids[$name]}" || { status=1 && echo "$name FAILED; see $output/$name.log"; }
  printf '%-16s%s\n' "$name" "$(tail -n 1 "$output/$name.log")"
done
echo
timeout 200 python3 tools/gpu_report.py 2> "$output/report.log" | tee "$output/report.txt" || status=1
exit $status
