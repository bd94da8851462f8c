#!/usr/bin/env bash
# Ends the Ray that a cluster file started on this machine, with RAY_OOD_NODE set to the user's home.
# `ray stop` would also end the user's other Ray jobs.
set -uo pipefail

ours() { grep -lsxzF "RAY_OOD_NODE=$HOME" /proc/[0-9]*/environ | cut -d/ -f3; }

for signal in TERM TERM TERM KILL; do
  mapfile -t left < <(ours)
  ((${#left[@]})) || break
  kill -s "$signal" "${left[@]}" 2>/dev/null
  sleep 1
done
