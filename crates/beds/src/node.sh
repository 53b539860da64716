#!/usr/bin/env bash
# Sets up a machine and runs a container runtime on it. After the runtime exits, a write to /run/again restarts it.
#
#   node.sh docker|podman-cni|podman-netavark nft|legacy
set -euo pipefail
runtime=$1 iptables=$2

for tool in {iptables,ip6tables}{,-save,-restore}; do
    ln -sf "/usr/sbin/xtables-$iptables-multi" "/etc/alternatives/$tool"
done
rm -f /etc/resolv.conf
echo "nameserver 127.0.0.53" >/etc/resolv.conf
if compose=$(command -v docker-compose); then
    mkdir -p /usr/local/lib/docker/cli-plugins
    ln -sf "$compose" /usr/local/lib/docker/cli-plugins/
fi

# `docker exec` would otherwise write to /tmp, which is read-only in the VM.
daemon=(env XDG_RUNTIME_DIR=/run dockerd --storage-driver overlay2 --default-ulimit nofile=1024:1024)
if [[ $runtime == podman-* ]]; then
    daemon=(podman system service --time 0)
    mkdir -p /etc/containers /run/podman
    # Machines share /dev/shm, where Podman keeps its locks by default, so file locks are used instead.
    cat >/etc/containers/containers.conf <<EOF
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[network]
network_backend = "${runtime#podman-}"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
runtime = "runc"
EOF
fi
if [[ $runtime == podman-netavark ]]; then
    prefix=$(dirname "$(command -v docker-compose)")/..
    # conda-forge's Podman would otherwise read its settings and store its networks under its own prefix.
    sed -i '/^network_backend/a network_config_dir = "/etc/containers/networks"' /etc/containers/containers.conf
    printf '#!/bin/sh\nCONTAINERS_CONF_OVERRIDE=/etc/containers/containers.conf exec "%s" "$@"\n' \
        "$prefix/bin/podman" >/usr/local/bin/podman
    chmod +x /usr/local/bin/podman
fi

mkfifo /run/again
echo "the node is set up"
while true; do
    "${daemon[@]}" &
    wait $! || true
    touch /run/ended
    cat /run/again
done
