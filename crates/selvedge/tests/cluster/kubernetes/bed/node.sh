#!/usr/bin/env bash
# Runs containerd and a kubelet, on a machine that machine.sh made.
#
#   node.sh DIRECTORY ADDRESS KUBECONFIG
#
# The images in DIRECTORY/images are its only ones.
set -euo pipefail
directory=$1 address=$2 kubeconfig=$3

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
# ctr 2 does not wait for the socket to appear.
timeout 60 sh -c 'until test -S /run/containerd/containerd.sock; do sleep 0.1; done'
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
