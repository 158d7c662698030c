#!/bin/bash
# Gives containerd the images that it would otherwise pull.
set -euo pipefail

ctr --namespace k8s.io images import /kind/images/every-node.tar
if [[ $HOSTNAME == *-control-plane ]]; then
  ctr --namespace k8s.io images import /kind/images/control-plane.tar
fi
