#!/usr/bin/env bash
# Makes a machine for a container runtime, in the network namespace that it is started in, and runs COMMAND there.
#
#   machine.sh DIRECTORY NAME CGROUPS COMMAND…
#
# The new machine sees the real machine's files, but its writes to /etc, /run, /var and the like are private. CGROUPS
# lists one cgroup directory per line. DIRECTORY/pid gets the id of a process whose namespaces can be entered.
set -euo pipefail
directory=$1 name=$2 cgroups=$3

if (($$ != 1)); then
    while read -r cgroup; do
        echo $$ >"$cgroup/cgroup.procs"
    done <<<"$cgroups"
    read -r pid _ </proc/self/stat
    echo "$pid" >"$directory/pid"
    exec unshare --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi

hostname "$name"
hierarchies=$(awk '$3 ~ /^cgroup/ { print $2, $3, $4 }' /proc/self/mounts)
umount --lazy /sys
mount -t sysfs sysfs /sys
mount -t tmpfs cgroups /sys/fs/cgroup
while read -r path type options; do
    mkdir -p "$path"
    mount -t "$type" -o "$options" cgroup "$path"
done <<<"$hierarchies"

for path in /run /var/cache /var/lib /var/log; do
    mount -t tmpfs own "$path"
done
for path in /etc /opt /usr/local; do
    mkdir -p "/run/own$path"/{upper,work}
    mount -t overlay -o "lowerdir=$path,upperdir=/run/own$path/upper,workdir=/run/own$path/work" own "$path"
done
rm -rf /etc/cni /opt/cni
echo "127.0.0.1 localhost" >/etc/hosts
echo "$name" >/etc/hostname

# These sysctls are not namespaced, and a kubelet or dockerd would set them. Private files are mounted over them.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run/own)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

exec "${@:4}"
