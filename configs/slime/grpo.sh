#!/usr/bin/env bash
# GRPO with slime on one node, in slime's image. Arguments are further flags, and override these.
# docs/guides/slime.md has the steps that come first.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
SLIME=${SLIME:-/root/slime}
MEGATRON=${MEGATRON:-/root/Megatron-LM}
ARCHITECTURE=${ARCHITECTURE:-qwen3-4B} # This names a file in slime's scripts/models.
MODEL=$(realpath -ms "${MODEL:-/root/Qwen3-4B}")
CONVERTED=$(realpath -ms "${CONVERTED:-${MODEL}_torch_dist}")
SAVE=$(realpath -ms "${SAVE:-${MODEL}_slime}")
DATA=$(realpath -ms "${DATA:-game.parquet}")
GPUS=${GPUS:-8}
CONTEXT_TOKENS=${CONTEXT_TOKENS:-16384}
RESPONSE_TOKENS=${RESPONSE_TOKENS:-8192}

need() {
    [[ -e $1 ]] || { echo "$1 is missing. $2" >&2 && exit 1; }
}
need "$SLIME/train.py" "Set SLIME to slime's repository."
need "$SLIME/scripts/models/$ARCHITECTURE.sh" "Set ARCHITECTURE to a name in that folder."
need "$MEGATRON/megatron/training" "Set MEGATRON to Megatron-LM's repository."
need "$MODEL/config.json" "Set MODEL to a folder with the Hugging Face model."
need "$CONVERTED" "Write it with slime's tools/convert_hf_to_torch_dist.py, or set CONVERTED."
need "$DATA" "Write it with \`forkgym tasks\`, or set DATA."

set +u # Some of slime's files read variables that may be unset.
# shellcheck source=/dev/null
source "$SLIME/scripts/models/$ARCHITECTURE.sh"
set -u

# Ray's workers get the variables that Ray started with, and not those of train.py. So train.py
# starts a Ray of its own, which ends with it.
export PYTHONPATH=$MEGATRON${PYTHONPATH:+:$PYTHONPATH}
export CUDA_DEVICE_MAX_CONNECTIONS=1 PYTHONUNBUFFERED=1
export RAY_ADDRESS=local RAY_USAGE_STATS_ENABLED=0

# Megatron's defaults are a dropout of 0.1, under which the trained policy is not the sampled one,
# and a learning rate that falls to 0. With --load, a second start goes on from the last save.
exec python3 "$SLIME/train.py" "${MODEL_ARGS[@]}" \
    --hf-checkpoint "$MODEL" \
    --ref-load "$CONVERTED" \
    --load "$SAVE" \
    --save "$SAVE" \
    --save-interval 10 \
    --actor-num-nodes 1 \
    --actor-num-gpus-per-node "$GPUS" \
    --num-gpus-per-node "$GPUS" \
    --colocate \
    --rollout-num-gpus-per-engine 1 \
    --sglang-mem-fraction-static 0.7 \
    --prompt-data "$DATA" \
    --input-key prompt \
    --metadata-key extra_info \
    --apply-chat-template \
    --rollout-shuffle \
    --custom-generate-function-path forkgym.trainers.slime.generate \
    --custom-reward-post-process-path forkgym.trainers.slime.post_process_rewards \
    --custom-config-path "$here/forkgym.yaml" \
    --rollout-max-response-len "$RESPONSE_TOKENS" \
    --rollout-max-context-len "$CONTEXT_TOKENS" \
    --num-rollout 100 \
    --rollout-batch-size 32 \
    --n-samples-per-prompt 8 \
    --global-batch-size 256 \
    --balance-data \
    --advantage-estimator grpo \
    --optimizer adam \
    --lr 1e-6 \
    --lr-decay-style constant \
    --attention-dropout 0 \
    --hidden-dropout 0 \
    --accumulate-allreduce-grads-in-fp32 \
    --attention-softmax-in-fp32 \
    --attention-backend flash \
    --recompute-granularity full \
    --recompute-method uniform \
    --recompute-num-layers 1 \
    --use-dynamic-batch-size \
    --max-tokens-per-gpu "$CONTEXT_TOKENS" \
    "$@"
