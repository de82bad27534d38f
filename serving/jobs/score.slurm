#!/bin/bash
# Scores volumes as a job array. A task that is pre-empted continues where it stopped.
#
#   job=$(sbatch --parsable score.slurm shards cortex.zarr --runtime tensorrt)
#   sbatch --dependency="afterany:$job" --wrap 'macs-deploy select shards/*-shard --out round1'
#
# The first argument is a folder for the shards, and the rest go to `macs-deploy score`.
# select names any shard that is missing. To redo some, as in --array=3,5, keep SHARDS as it was.
#SBATCH --job-name=macs-score
#SBATCH --array=1-8
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail
SHARDS=${SHARDS:-8}

exec macs-deploy score "${@:2}" --json \
  --shard "$SLURM_ARRAY_TASK_ID/$SHARDS" --out "$1/$SLURM_ARRAY_TASK_ID-shard"
