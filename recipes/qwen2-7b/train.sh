#!/usr/bin/env bash
# The paper's settings. Usage: train.sh --text FILE --questions FILE --out DIR
set -euo pipefail

exec accelerate launch --config_file "$(dirname "$0")/accelerate.yaml" -m server \
    train-skeptic Qwen/Qwen2-7B --full --no-own-answers --no-twins \
    --replay 0.1 --threshold 0.5 --epochs 1 --weight-decay 0.01 \
    --pretrain-rate 5e-7 --pretrain-batch 1024 --length 1024 \
    --tune-rate 1e-6 --tune-batch 128 --window 1024 \
    --checkpoint-steps 200 "$@"
