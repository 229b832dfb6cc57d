#!/usr/bin/env bash
# Installs the last commit as the README does, with the oldest release of each dependency that pyproject.toml allows.
# Then runs an analyzer, the simulator and REST there, and watches a job whose PyTorch is in another environment.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
training=$checkout/.venv/bin
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || :; wait; rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" source
"$training/python" - >floors.txt <<'PYTHON'
import pathlib, tomllib
for line in tomllib.loads(pathlib.Path("source/pyproject.toml").read_text())["project"]["dependencies"]:
    name, floor = line.split(">=")
    print(f"{name}=={floor}")
PYTHON
PIP_CONSTRAINT=$scratch/floors.txt make --silent -C source install PREFIX="$scratch"
export PATH=$scratch/bin:$training:$PATH XDG_STATE_HOME=$scratch CCLD_RING_DIR=$scratch/rings GLOO_SOCKET_IFNAME=lo

# Waits until a command's output has a pattern.
until_seen() {
  local deadline=$((SECONDS + 90))
  while [ $SECONDS -lt $deadline ]; do
    "${@:2}" >seen 2>&1 && grep -q -E "$1" seen && return
    sleep 1
  done
  echo "\`${*:2}\` did not show $1" && cat seen ./*.log
  exit 1
}

# Checks a command's exit status.
exits_with() {
  local status=0
  "${@:2}" >seen 2>&1 || status=$?
  [ $status = "$1" ] || { cat seen && echo "\`${*:2}\` exited with $status, not $1" && exit 1; }
}

echo "== commands"
for command in run analyzer agent env check status report diagnose deploy simulate demo; do
  exits_with 0 ccld $command --help
done
exits_with 2 ccld status --days never
exits_with 2 ccld status --config missing.toml
exits_with 2 ccld nonsense
mkdir other && echo 'raise SystemExit(9)' >other/ccld.py
PYTHONPATH=other exits_with 0 ccld run true
exits_with 2 ccld simulate && grep Missing seen
until_seen '^OK' ccld check --config missing.toml --health
until_seen 'ok +pytorch' ccld check --passive

echo "== analyzer, simulator and REST"
read -r grpc http < <(PYTHONPATH=$checkout/tests python -c 'from support.lab import free_port; print(free_port(), free_port())')
export CCLD_URL=http://127.0.0.1:$http
ccld analyzer --grpc "127.0.0.1:$grpc" --http "127.0.0.1:$http" >analyzer.log 2>&1 &
analyzer=$!
until_seen 'No job' ccld status
ccld simulate --analyzer "127.0.0.1:$grpc" --job simulated --ranks 64 --fault hardware_fault/gpu --culprit 9 --after 3 \
  >simulator.log 2>&1 &
simulator=$!
until_seen '^sim-' ccld status --exclude
until_seen 'rank 9' ccld status simulated
exits_with 0 ccld report simulated
for route in '' metrics openapi.json v1/jobs/simulated/{ranks,timeline}; do
  exits_with 0 python -c 'import httpx, sys; httpx.get(sys.argv[1], trust_env=False).raise_for_status()' "$CCLD_URL/$route"
done
kill $simulator && wait $simulator || :
kill $analyzer && wait $analyzer
! grep -B3 -A30 Traceback analyzer.log simulator.log || exit 1

echo "== a job in another environment"
exits_with 124 timeout --preserve-status 120 ccld run --on-hang stop --hang-after 8 -- \
  torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port "$grpc" source/examples/train.py --stall 1 --at 5
grep 'Culprit: rank 1' seen
