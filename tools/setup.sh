#!/usr/bin/env bash
# Creates .venv, with the versions in environment/uv.lock. The argument says how much to install:
#   command     the phys-mamba command and the Python API, with PyTorch only where there is an NVIDIA GPU
#   nodes       those, and ROS 2 Jazzy unless a ROS 2 is sourced
#   everything  those, with PyTorch, detection, training and the test tools
set -euo pipefail
cd "$(dirname "$0")/.."

python=.venv/bin/python
scope=${1:-everything}
log_step() { echo "[set-up, $SECONDS s] $*"; }
exit_with_error() { echo "error: $*" >&2; exit 1; }
get_version() { $python -c "import importlib.metadata as m; print(m.version('$1'))" 2> /dev/null || true; }
get_python_version() { "$1" -c 'import sysconfig; print(sysconfig.get_python_version())' 2> /dev/null || true; }

PATH=$PATH:$PWD/.uv/bin
if ! command -v uv > /dev/null; then
  log_step "Installing uv into .uv"
  python3 -m pip install --quiet --root-user-action=ignore --no-warn-conflicts --target .uv uv 2> /dev/null ||
    { python3 -m venv .uv && .uv/bin/pip install --quiet uv; } > /dev/null 2>&1 ||
    exit_with_error "set-up needs uv, and python3 could not install it; install uv (https://docs.astral.sh/uv/)"
fi
export UV_NO_PROGRESS=1

ros_source=wheels
venv_options=()
if tr : '\n' <<< "${AMENT_PREFIX_PATH:-}" | grep -v -x -F "$PWD/.venv" | grep -q .; then
  ros_source=sourced
  venv_options=(--system-site-packages)
  # The distribution's compiled packages load only in the Python that they were built for.
  request=$(tr : '\n' <<< "$AMENT_PREFIX_PATH" | while read -r prefix; do
    compgen -G "$prefix/lib/python3.*/*-packages/rclpy" || compgen -G "$prefix/local/lib/python3.*/*-packages/rclpy" || true
  done | grep -v -F "$PWD/.venv/" | grep -o 'python3\.[0-9]*' | sed -n 1p || true)
  [ ! -x "/usr/bin/$request" ] || [ -z "$request" ] || request=/usr/bin/$request
  request=${PYTHON:-${request:-python3}}
else
  request=${PYTHON:-$(cat .python-version)}
fi
interpreter=$(uv python find --system "$request" 2> /dev/null ||
  { uv python install --quiet --no-bin "$request" && uv python find --system "$request"; } 2> /dev/null) ||
  exit_with_error "set-up needs Python $request, and uv could not find or download it; install it and run this again"

log_step "Creating the virtual environment .venv with Python $(get_python_version "$interpreter")"
if [ -e .venv/pyvenv.cfg ] && [ "$(get_python_version $python)" != "$(get_python_version "$interpreter")" ]; then
  backup=$(mktemp -d .venv-old-XXXX)
  log_step "Moving the previous .venv, which has another Python, to $backup"
  mv -T .venv "$backup"
fi
uv venv --quiet --allow-existing --no-project --python "$interpreter" "${venv_options[@]}" .venv

selection=()
[ "$scope" != everything ] || selection+=(--group development)
if [ "$ros_source" = wheels ] && [ "$scope" != command ]; then
  [ "$(uname -m)" = x86_64 ] ||
    exit_with_error "ROS 2 is on PyPI for x86_64 only, not $(uname -m); install ROS 2, source it, and run this again"
  selection+=(--group jazzy)
  [ "$scope" != everything ] || selection+=(--group jazzy-build)
fi

install_locked() {
  uv export --quiet --project environment --frozen --python $python --no-hashes --no-emit-local "$@" |
    uv pip install --quiet --python $python --no-deps --requirements -
}

# A PyTorch that set-up did not install is the user's, and stays with the packages that depend on its build.
torch_version=$(get_version torch)
if [[ $torch_version =~ ^(1|2\.[0-4])\. ]] && ! compgen -G '.venv/lib/*/site-packages/torch' > /dev/null; then
  torch_version= # The system's is too old to use. One in .venv hides it, and does not change it.
fi
without_torch=(--prune torch --prune torchvision)
needs_torch=
if [ -n "$torch_version" ] && ! grep -q -s -x -F "torch==$torch_version" .venv/pinned-torch.txt; then
  log_step "Keeping your PyTorch $torch_version"
  if [ "$scope" = everything ] && { [[ $torch_version =~ ^2\.[0-5]\. ]] || [ -z "$(get_version torchvision)" ]; }; then
    log_step "Leaving out the detector, which needs PyTorch 2.6 or later and the torchvision that matches it" >&2
    without_torch+=(--prune ultralytics-opencv-headless)
  fi
elif [ "$scope" = everything ] || [ -n "$torch_version" ] ||
  [ -e /dev/nvidiactl ] || [ -e /dev/dxg ] || [ -e /etc/nv_tegra_release ]; then
  needs_torch=yes
else
  log_step "There is no NVIDIA GPU, so PyTorch is left out"
  without_torch+=(--prune onnx)
fi

log_step "Installing the package and its libraries (about 1 GB)"
install_locked "${selection[@]}" "${without_torch[@]}"
uv pip install --quiet --python $python --no-deps --editable .

# The kernels and ROS's message packages compile while PyTorch downloads. The demo does not wait for the kernels.
if [ "$scope" != nodes ]; then
  log_step "Compiling the kernels for this CPU"
  $python -m phys_mamba_ros compile > /dev/null 2>&1 &
  kernel_process=$!
fi
if [ "$scope" != command ]; then
  log_step "$([ $ros_source = sourced ] && echo "Linking the package into your ROS 2" || echo "Installing ROS 2 Jazzy")"
  $python tools/ros_environment.py $ros_source $([ "$scope" = nodes ] && echo --restore-only) &
  ros_process=$!
fi
if [ -n "$needs_torch" ]; then
  log_step "Installing PyTorch (about 6 GB)"
  install_locked "${selection[@]}"
  echo "torch==$(get_version torch)" >> .venv/pinned-torch.txt
fi
[ -z "${ros_process:-}" ] || wait "$ros_process"
[ -z "${kernel_process:-}" ] || wait "$kernel_process" || exit_with_error "compiling failed; .venv/bin/phys-mamba compile gives the cause"

for part in command nodes everything; do
  touch .venv/has-$part
  [ $part != "$scope" ] || break
done
log_step "Ready. To use it in this terminal, run: source .venv/bin/activate"
