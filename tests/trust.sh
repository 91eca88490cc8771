#!/usr/bin/env bash
# The long checks on a GPU: random problems, replays and threads, then compute-sanitizer. See docs/testing.md.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

# Without a GPU the tests would be simulated or skipped, and pass.
"$python" -c 'import sys; from jax_cutlass._core import extension; sys.exit(extension.unavailable_reason())'
command -v compute-sanitizer >/dev/null || { echo "Put the CUDA toolkit's compute-sanitizer on PATH." >&2; exit 1; }

timeout 1800 "$python" -m pytest -n auto --maxprocesses 12 --soak tests/test_soak.py

export XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_enable_command_buffer="  # The sanitizer itself can crash on CUDA graphs.
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
for tool in memcheck synccheck racecheck; do
  for card in "" --capability=8.6; do
    log="$logs/$tool$card"
    timeout 1800 compute-sanitizer --tool $tool --kernel-name kns=jax_cutlass --report-api-errors no --error-exitcode 1 \
      "$python" -m pytest -q -m gpu $card tests/test_sanitizer.py tests/test_small_m.py::test_for_racecheck \
      > "$log.log" 2>&1 || touch "$log.failed" &
  done
done
wait
tail -n +1 "$logs"/*.log
if ls "$logs" | grep '\.failed$'; then exit 1; fi
