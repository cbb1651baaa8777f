#!/usr/bin/env bash
# The recommended script: appworld_grpo.sh with all 40,960 tokens of Qwen3-8B's context.
set -euo pipefail

export RESPONSE_TOKENS=${RESPONSE_TOKENS:-31744} SEQUENCE_PARALLEL=${SEQUENCE_PARALLEL:-2}
exec bash "$(dirname "${BASH_SOURCE[0]}")/appworld_grpo.sh" "$@"
