#!/bin/bash
# The first process of the private engine's namespaces: gives them a root, then becomes dockerd.
#
# usage: engine-init.sh PACKAGES STATE CGROUP_MOUNT_POINT:CONTROLLERS...
set -euo pipefail
packages=$1 state=$2
shift 2

# The root is the Debian packages under a layer in memory, so the engine sees no file of the host.
mount -t tmpfs tmpfs "$state/mount"
cd "$state/mount"
mkdir packages changes scratch root
mount --bind "$packages" packages
mount -t overlay -o lowerdir=packages/tools:packages/root,upperdir=changes,workdir=scratch overlay root
cd root
mkdir -p var/lib/docker usr/lib/modules
mount --bind "$state/data" var/lib/docker
mount -t tmpfs tmpfs run
mount -t proc proc proc
mount -t sysfs -o ro sysfs sys

# A privileged container gets every device that its engine has, so the engine has no real one.
mount -t tmpfs -o mode=755 tmpfs dev
cp -a /dev/{null,zero,full,random,urandom,tty} dev/
mkdir dev/{pts,shm}
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd

mkdir host
pivot_root . host
hash -r
umount --lazy /host
mount --make-rshared /

mount -t tmpfs tmpfs /sys/fs/cgroup
for hierarchy in "$@"; do
  mount_point=${hierarchy%%:*} controllers=${hierarchy#*:}
  mkdir -p "$mount_point"
  case $controllers in
    '') mount -t cgroup2 cgroup2 "$mount_point" ;;
    name=*) mount -t cgroup -o "none,$controllers" cgroup "$mount_point" ;;
    *) mount -t cgroup -o "$controllers" cgroup "$mount_point" ;;
  esac
done

# Under cgroup v2, only a cgroup with no process of its own can hand controllers down.
if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
  mkdir /sys/fs/cgroup/engine
  echo $$ >/sys/fs/cgroup/engine/cgroup.procs
  read -ra available </sys/fs/cgroup/cgroup.controllers
  echo "${available[@]/#/+}" >/sys/fs/cgroup/cgroup.subtree_control
fi

# Of the sysctls, only the network's belong to these namespaces. The rest are the host's.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys

ip link set lo up
rm -f /etc/resolv.conf
echo 'nameserver 127.0.0.1' >/etc/resolv.conf
echo '127.0.0.1 localhost' >/etc/hosts

exec catatonit -- dockerd --host unix:///run/engine.sock --exec-opt native.cgroupdriver=cgroupfs
