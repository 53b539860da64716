# Alerting rules for Prometheus. They expect the agents and the servers in jobs whose names begin with "selvedge".
groups:
  - name: selvedge
    rules:
      - alert: SelvedgeDown
        expr: up{job=~"selvedge.*"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is down. Its kernel keeps forwarding with the last applied state."
      - alert: SelvedgeKernelRefusesWrites
        expr: selvedge_programming_failing_seconds > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The kernel of {{ $labels.instance }} rejects updates. Run selvedge status there."
      - alert: SelvedgeStale
        expr: selvedge_stale_seconds > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is out of sync with its server, and is serving stale state."
      - alert: SelvedgeProgrammingSlow
        expr: histogram_quantile(0.99, rate(selvedge_programming_duration_seconds_bucket[10m])) > 4
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Changes take over 4 seconds to reach the kernel of {{ $labels.instance }}."
      - alert: SelvedgePeerUnreachable
        expr: max by (job) (selvedge_unreachable_peers) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Some nodes do not reach each other. Run selvedge mesh."
      - alert: SelvedgeConflict
        expr: max by (job) (selvedge_conflicts) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Two services claim one port or address. Run selvedge status."
      - alert: SelvedgeServiceWithoutBackends
        expr: max by (job, name) (selvedge_service_without_backends) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Service {{ $labels.name }} has no backend, and refuses its clients."
      - alert: SelvedgeErrors
        expr: max by (job) (selvedge_problems{severity="error"}) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Some services or nodes report errors. Run selvedge status."
      - alert: SelvedgeRepairsOften
        expr: sum without (kind) (increase(selvedge_repairs_total[15m])) > 20
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Another program on {{ $labels.instance }} keeps undoing what Selvedge writes."
      - alert: SelvedgeNodeAbsent
        expr: selvedge_server_nodes{state="absent"} > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} nodes are not connected. Run selvedge get nodes."
      - alert: SelvedgeNodeBehind
        expr: selvedge_server_revision - selvedge_server_revision_lag < selvedge_server_revision offset 2m
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "A node is more than 2 minutes behind the server. Run selvedge get nodes."
      - alert: SelvedgeStoreDown
        expr: selvedge_server_store_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd, and rejects changes."
