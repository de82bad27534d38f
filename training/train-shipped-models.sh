#!/usr/bin/env bash
# Trains the models that ship in core/macs_core/models/shipped into the folder given.
# MACS_DATA must hold the folders named below.
set -euo pipefail
out=${1:?Give a folder for the models.}
data=$MACS_DATA/domains

# Each of the three tissues gets a third of the crops, so cremi-a is named twice.
macs-deploy train "$data"/{cremi-a,cremi-a,snemi3d} "$MACS_DATA"/{stacks/snemi3d,stacks/fib25,extra/fib25-b} \
  --out "$out/general" --steps 24000 --variety 0.65 \
  --pixel-size={4,4,6,6,10,10} --membrane-width={8,8,6,6,4,4} \
  --terms={'CC BY','CC BY','ODC-By 1.0','ODC-By 1.0','CC BY','CC BY'}
macs-deploy train "$data/cremi-a" --out "$out/cremi-a" --arch resunet --steps 3000 --pixel-size 4 --terms 'CC BY'
macs-deploy train "$data/snemi3d" --out "$out/snemi3d" --arch deeplab --steps 5000 --pixel-size 6 --terms 'ODC-By 1.0'
macs-deploy train "$data/fib25" --out "$out/fib25" --arch compact --steps 5000 --pixel-size 10 --terms 'CC BY'
