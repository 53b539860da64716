#!/usr/bin/env bash
# Makes a machine for containerd and a kubelet, in the network namespace that it is started in.
#
#   node.sh DIRECTORY NAME ADDRESS KUBECONFIG CGROUP…
#
# It sees this machine's files, but what it writes to the usual places stays its own. The images in
# DIRECTORY/images are its only ones.
set -euo pipefail
directory=$1 name=$2 address=$3 kubeconfig=$4

if (($$ != 1)); then
    for cgroup in "${@:5}"; do
        echo $$ >"$cgroup/cgroup.procs"
    done
    exec unshare --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc bash "$0" "${@:1:4}"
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

for path in /run /var/lib /var/log; do
    mount -t tmpfs own "$path"
done
for path in /etc /opt; do
    mkdir -p "/run/own$path"/{upper,work}
    mount -t overlay -o "lowerdir=$path,upperdir=/run/own$path/upper,workdir=/run/own$path/work" own "$path"
done
rm -rf /etc/cni /opt/cni
echo "127.0.0.1 localhost" >/etc/hosts

# These belong to the whole machine, and the kubelet would set them.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run/own)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

cat >/run/containerd.toml <<EOF
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/opt/cni/bin"
conf_dir = "/etc/cni/net.d"
EOF
containerd --config /run/containerd.toml >"$directory/containerd.log" 2>&1 &
for image in "$directory"/images/*; do
    ctr --connect-timeout 60s --namespace k8s.io images import "$image"
done

cat >/run/kubelet.yaml <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
evictionHard: {memory.available: 1Mi}
failSwapOn: false
imageGCHighThresholdPercent: 100
makeIPTablesUtilChains: false
oomScoreAdj: 0
protectKernelDefaults: true
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
EOF
kubelet --config /run/kubelet.yaml --kubeconfig "$kubeconfig" --node-ip "$address" &
wait -n
