#!/bin/bash
# A node's first process: keeps the node off the host's kernel settings, gives its pods a network,
# and hands over to kind's own entrypoint.
set -euo pipefail

shield_host() {
  mount --bind /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net
  mount -o remount,bind,ro /proc/sys

  # kubelet sets these unless it finds them so already, and they are the whole machine's.
  local -A expected=(
    [kernel/keys/root_maxbytes]=25000000
    [kernel/keys/root_maxkeys]=1000000
    [kernel/panic]=10
    [kernel/panic_on_oops]=1
    [vm/overcommit_memory]=1
    [vm/panic_on_oom]=0
  )
  local name stand_in
  for name in "${!expected[@]}"; do
    stand_in=$(mktemp -p /run)
    echo "${expected[$name]}" >"$stand_in"
    mount --bind "$stand_in" "/proc/sys/$name"
  done
  ln -sf null /dev/kmsg
}

# In place of kindnet, whose image is in a registry. The node a.b.c.N has the pods 10.244.N.0/24.
connect_pods() {
  local address peer
  address=$(ip -json -4 address show eth0 | jq -r '.[0].addr_info[0].local')
  echo 1 >/proc/sys/net/ipv4/ip_forward
  for peer in {2..15}; do
    [[ $peer == "${address##*.}" ]] || ip route replace "10.244.$peer.0/24" via "${address%.*}.$peer"
  done
  jq -n --arg subnet "10.244.${address##*.}.0/24" '{
    cniVersion: "1.0.0",
    name: "pods",
    plugins: [{
      type: "ptp",
      ipMasq: true,
      ipam: {type: "host-local", dataDir: "/run/cni-ipam", $subnet, routes: [{dst: "0.0.0.0/0"}]}
    }]
  }' >/etc/cni/net.d/10-pods.conflist
}

shield_host
connect_pods
exec /usr/local/bin/entrypoint "$@"
