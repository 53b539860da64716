apiVersion: v2
name: selvedge
description: A pod network, service proxy and network policy engine in one DaemonSet
version: 0.1.0
appVersion: 0.1.0
