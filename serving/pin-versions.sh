#!/usr/bin/env bash
# Rewrites constraints.txt, the versions that the Docker images install. It needs uv.
set -euo pipefail
cd "$(dirname "$0")/.."
{
  echo "# Written by pin-versions.sh."
  uv pip compile pyproject.toml --extra train --extra torch --extra cluster --quiet \
    --python-version 3.11 --python-platform x86_64-manylinux_2_34 --no-header --no-annotate
  # Resolving this one would download gigabytes. It pins its own parts.
  echo "tensorrt==${TENSORRT:-11.4.0.106}"
} > serving/constraints.txt
