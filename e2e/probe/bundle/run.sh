#!/usr/bin/env bash
# Checks and times Warmset's CUDA and NVML paths on this host's first GPU, and changes none of the
# GPU's settings. For a few seconds it fills the GPU's memory, so use one that nothing else needs.
# It needs only the NVIDIA driver. With Python it also prints a table of speeds,
# and with PyTorch and transformers it measures them beside it. It uses a cuBLASLt that it finds on
# the library path, in PyTorch or in /usr/local/cuda, and times the engine with it and without.
#
# usage: run.sh [SIZE...]    the shapes to time: tiny, 1b or 8b. Default: 1b, and 8b if it fits.
#                            With tiny alone, every check is small enough for an emulated GPU
set -euo pipefail
cd "$(dirname "$0")"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
failures=0

# Goes on after a failure, so that one run tells all that is wrong.
check() {
  printf '\n== %s\n' "$1"
  shift
  "$@" || { echo "FAILED"; failures=$((failures + 1)); }
}

nvml_and_cuda_see_the_same_gpus() {
  ./warmset-device-plugin discover || return
  ./warmset-device-plugin discover --json >"$scratch/gpus.json" || return
  ./warmset-probe uuids >"$scratch/uuids" || return
  while read -r uuid; do
    grep -q "\"$uuid\"" "$scratch/gpus.json" || { echo "NVML does not list $uuid"; return 1; }
    echo "  ok  CUDA shows $uuid too"
  done <"$scratch/uuids"
}

the_health_probe_passes() {
  time ./warmset-device-plugin probe "$(head -n1 "$scratch/uuids")"
}

cublas_is_on() {
  local paths
  paths=$(./warmset-probe paths "$scratch/tiny" 2>/dev/null) || true
  [[ $paths == *"cublaslt is on"* ]]
}

find_cublas() {
  cublas_is_on && return
  local folders=() library
  mapfile -t folders < <(python3 -c 'import sys; print(*(f"{p}/nvidia" for p in sys.path), sys.prefix + "/lib", sep="\n")' 2>/dev/null)
  library=$(find -L "${folders[@]}" /usr/local/cuda/lib64 -maxdepth 3 -name 'libcublasLt.so.1[23]' -print -quit 2>/dev/null) || true
  [ -n "$library" ] || return 0
  echo "Using $library"
  export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${library%/*}
}

without() {
  WARMSET_CUDA_DISABLE=$1 "${@:2}"
}

the_worker_runs_a_batch() {
  for id in $(seq 40); do
    printf '{"custom_id":"%s","method":"POST","url":"/v1/chat/completions","body":%s}\n' "$id" \
      '{"messages":[{"role":"user","content":"Hello"}],"max_tokens":8,"top_p":0.9,"n":2,"presence_penalty":1}'
  done >"$scratch/in.jsonl"
  ./warmset-worker batch --device cuda:0 --model "$scratch/tiny" \
    --input "$scratch/in.jsonl" --output "$scratch/out.jsonl" || return
  [ "$(grep -c '"status_code":200' "$scratch/out.jsonl")" = 40 ]
}

time_the_engine() {
  local model=$scratch/$1 reports=$scratch/$1-speeds
  local workloads=(1x128+128 16x128+128 64x128+128 256x128+128 4x384+0)
  if [ "$1" = tiny ]; then workloads=(1x8+8 20x4+4); fi
  local speed=(./warmset-probe speed --gpu 0 "$model" "${workloads[@]}")
  mkdir -p "$reports"
  ./warmset-probe write-model "$1" "$model" || return
  ./warmset-probe copies >"$scratch/copies.json" || return
  without cublaslt "${speed[@]}" >"$reports/BF16 without cuBLASLt.json" || return
  if cublas_is_on; then "${speed[@]}" >"$reports/BF16 with cuBLASLt.json" || return; fi
  "${speed[@]}" --quantization Q8_0 >"$reports/Q8_0.json" || return
  if command -v python3 >/dev/null; then
    python3 compare.py "$model" "$scratch/copies.json" "$reports"/*
  else
    tail -n+1 "$scratch/copies.json" "$reports"/*
  fi
}

the_footprint_is_true() {
  local inspect=(./warmset-worker inspect --device cuda:0 --model "$scratch/$1" "${@:2}")
  "${inspect[@]}" || return
  "${inspect[@]}" --json >"$scratch/verdict.json" || return
  ./warmset-probe footprint "$scratch/$1" "$scratch/verdict.json" "${@:2}"
}

./warmset-probe write-model tiny "$scratch/tiny"
find_cublas
large=(--large) families=()
if [ "$*" = tiny ]; then large=() families=(gemma3:f16 bert:f32); fi

check "NVML discovery" nvml_and_cuda_see_the_same_gpus
check "The plugin's health probe" the_health_probe_passes
check "The engine's self-test" ./warmset-probe paths "$scratch/tiny"
check "Answers on the CPU" ./warmset-probe agree "${large[@]}"
for paths in "" cublaslt cublaslt,tensor-products,tensor-attention,graphs; do
  check "Answers on the GPU${paths:+, without $paths}" without "$paths" ./warmset-probe agree "${large[@]}" --gpu 0
  check "Quantised weights${paths:+, without $paths}" without "$paths" ./warmset-probe quantized
  check "Each architecture${paths:+, without $paths}" without "$paths" ./warmset-probe families --gpu 0 "${families[@]}"
  check "Large activations${paths:+, without $paths}" without "$paths" ./warmset-probe overflow --gpu 0
  check "Adapters and new weights${paths:+, without $paths}" without "$paths" ./warmset-probe weights
done
check "Penalties, biases, cuts and masks" ./warmset-probe logits-processors --gpu 0 "$scratch/tiny"
check "Steady steps" ./warmset-probe steady --gpu 0 "$scratch/tiny"
check "warmset-worker batch" the_worker_runs_a_batch

sizes=("$@")
if [ ${#sizes[@]} = 0 ]; then
  sizes=(1b)
  free_bytes=$(grep -som1 '"memoryFreeBytes": *[0-9]*' "$scratch/gpus.json" | head -n1 | tr -dc 0-9) || true
  if [ "${free_bytes:-0}" -gt $((32 << 30)) ]; then sizes+=(8b); fi
fi
for size in "${sizes[@]}"; do
  check "Speed, with seeded $size weights" time_the_engine "$size"
  check "Footprint of the $size model" the_footprint_is_true "$size"
  check "Footprint of the $size model in Q4_0" the_footprint_is_true "$size" --quantization Q4_0
  check "Parking and waking the $size model" ./warmset-probe memory "$scratch/$size"
done
check "Running out of memory" ./warmset-probe oom "$scratch/${sizes[0]}"

printf '\nchecks failed: %s\n' "$failures"
[ "$failures" = 0 ]
