#!/usr/bin/env bash
# Trains the models that ship in core/macs_core/models/shipped into the folder given.
# MACS_DATA must hold domains/cremi-a, domains/snemi3d and domains/fib25.
set -euo pipefail
out=${1:?Give a folder for the models.}
data=$MACS_DATA/domains

macs-deploy train "$data"/{cremi-a,snemi3d,fib25} --out "$out/general" --steps 6000 \
  --pixel-size 4 --pixel-size 6 --pixel-size 10 \
  --membrane-width 8 --membrane-width 6 --membrane-width 4 \
  --terms 'CC BY' --terms 'ODC-By 1.0' --terms 'CC BY'
macs-deploy train "$data/cremi-a" --out "$out/cremi-a" --arch resunet --steps 2500 --pixel-size 4 --terms 'CC BY'
macs-deploy train "$data/snemi3d" --out "$out/snemi3d" --arch deeplab --steps 4000 --pixel-size 6 --terms 'ODC-By 1.0'
macs-deploy train "$data/fib25" --out "$out/fib25" --arch compact --steps 3000 --pixel-size 10 --terms 'CC BY'
