{{- $wanted := toString .Values.metrics.monitoring }}
{{- $hasOperator := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1" }}
{{- if and .Values.metrics.enabled (or (eq $wanted "true") (and (eq $wanted "auto") $hasOperator)) }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: selvedge
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.metrics.labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: selvedge
  podMetricsEndpoints:
    # The pod declares no port, so its address is put together here, with brackets for IPv6.
    - relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", replacement: "$1:7476", targetLabel: __address__}
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", replacement: "[$1]:7476", targetLabel: __address__}
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {replacement: selvedge, targetLabel: job}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: selvedge
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.metrics.labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: selvedge-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    grafana_dashboard: "1"
data:
  selvedge.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
