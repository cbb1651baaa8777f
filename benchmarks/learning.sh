#!/usr/bin/env bash
# The learning curves of docs/reference/benchmarks.md, in a temporary folder.
# The reward is 0.9 for ending a reply of at most 10 tokens with the right number, and 0.1 for
# ending it with any number. The held-out tasks are sampled once at temperature 1, and the intervals
# are Wilson's. The splits overlap because only about 200 such questions exist.
# The published GRPO run dropped no group as stale, and masked 2 of 512 sequences whose logprobs
# were too far from the engine's.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
service=''
trap '[[ -z $service ]] || { kill "$service"; wait "$service"; }; rm -rf "$folder"' EXIT
cd "$folder"

OUT=finetune "$root/examples/reinforced_finetune.sh"
cat finetune/curve.csv

OMP_NUM_THREADS=1 "$root/.venv/bin/gym" serve reasoning_gym --config "$root/examples/sums.yaml" --port 0 2>log &
service=$!
until url=$(grep -s -m1 -o 'http://[0-9.]*:[0-9]*' log); do
  kill -0 "$service"
  sleep 1
done
OMP_WAIT_POLICY=passive "$root/.venv/bin/python" "$root/examples/train_grpo.py" reasoning_gym --url "$url"
cat grpo/curve.csv
PYTHONPATH=$root "$root/.venv/bin/python" -m benchmarks.unseen_tasks .forkgym
