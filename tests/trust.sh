#!/usr/bin/env bash
# The long checks on a GPU: random problems and programs, replays and threads, then compute-sanitizer. See docs/testing.md.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

# Without a GPU the tests would be simulated or skipped, and pass.
"$python" -c 'import sys; from jax_cutlass._core import extension; sys.exit(extension.unavailable_reason())'
command -v compute-sanitizer >/dev/null || { echo "Put the CUDA toolkit's compute-sanitizer on PATH." >&2; exit 1; }

timeout 1800 "$python" -m pytest -n auto --maxprocesses 12 --soak tests/kernels/test_soak.py tests/programs/test_random_{programs,steps}.py

export XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_enable_command_buffer="  # The sanitizer itself can crash on CUDA graphs.

# The sanitizer also crashes now and then in a long run on Hopper, and leaves its child waiting. So each run takes only
# a few tests, and one that ends on a signal rather than with a verdict is repeated.
sanitize() {
  local tool=$1 card=$2 log status
  shift 2
  log=$(mktemp)
  for _ in 1 2 3; do
    timeout 600 compute-sanitizer --tool "$tool" --kernel-name kns=jax_cutlass --report-api-errors no --error-exitcode 1 \
      "$python" -m pytest -q ${card:+--capability=$card} "$@" > "$log" 2>&1 &
    status=0
    wait $! || status=$?
    kill -KILL -- -$! 2>/dev/null || true
    [ $status -gt 128 ] || break
  done
  echo "$tool ${card:+as $card }$(tail -n 2 "$log" | tr -d '=' | xargs)"
  [ $status = 0 ] || cat "$log"
  rm "$log"
  [ $status = 0 ]
}
export -f sanitize
export python

tests=$("$python" -m pytest --collect-only -q tests/kernels/test_sanitizer.py tests/kernels/test_small_m.py::test_for_racecheck \
  tests/kernels/test_quantized_streamer.py::test_stream_k_reuses_its_scratch \
  tests/finetuning/test_fused_adapters.py::test_{few_rows,narrow_products_are_exact_on_small_integers} | grep ::)
failed=0
for tool in memcheck synccheck racecheck; do
  for card in "" 8.6; do
    chosen=$tests
    # That test's kernel gets a false report, which persistent/mainloop/weights_fp8.cuh explains.
    [ "$tool$card" != racecheck ] || chosen=$(grep -v 'gather out32' <<< "$tests")
    xargs -d '\n' -n 3 -P 3 bash -c 'sanitize "$@"' - $tool "$card" <<< "$chosen" &
  done
done
for job in $(jobs -p); do wait "$job" || failed=1; done
exit $failed
