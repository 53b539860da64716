image:
  repository: localhost/selvedge
  # The chart's appVersion, if it is empty.
  tag: ""
imagePullSecrets: []

# The agent's flags, without their dashes, such as `encryption: wireguard`. See docs/kubernetes.md.
settings: {}

# Where the container runtime looks for CNI files.
cni:
  confDir: /etc/cni/net.d
  binDir: /opt/cni/bin

# Limits each agent to its own Node. Turn it off only before Kubernetes 1.30, which has no ValidatingAdmissionPolicy.
admissionPolicy: true

metrics:
  # Serves /metrics at port 7476 of each node's address.
  enabled: true
  # Adds a PodMonitor, alerts and a Grafana dashboard. `auto` does so if the cluster has the Prometheus Operator.
  monitoring: auto
  # For the PodMonitor and the PrometheusRule, if your Prometheus selects them by label.
  labels: {}

resources:
  requests:
    cpu: 20m
    memory: 48Mi
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
