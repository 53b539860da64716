# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a node that is stuck fires, and one that follows a busy store does not
    interval: 1m
    input_series:
      - series: selvedge_server_revision{instance="stuck"}
        values: 100+100x10
      - series: selvedge_server_revision_lag{instance="stuck"}
        values: 0+100x10
      - series: selvedge_server_revision{instance="busy"}
        values: 100+100x10
      - series: selvedge_server_revision_lag{instance="busy"}
        values: 3+0x10
    alert_rule_test:
      - eval_time: 10m
        alertname: SelvedgeNodeBehind
        exp_alerts:
          - exp_labels: {instance: stuck, severity: warning}
            exp_annotations: {summary: A node is more than 2 minutes behind the server. Run selvedge get nodes.}
  - name: constant repairs fire, and one firewall reload does not
    interval: 1m
    input_series:
      - series: selvedge_repairs_total{instance="fought", kind="route"}
        values: 0+12x40
      - series: selvedge_repairs_total{instance="reloaded", kind="table"}
        values: 0+0x20 1+0x20
    alert_rule_test:
      - eval_time: 30m
        alertname: SelvedgeRepairsOften
        exp_alerts:
          - exp_labels: {instance: fought, severity: warning}
            exp_annotations: {summary: Another program on fought keeps undoing what Selvedge writes.}
  - name: a service without backends fires once for all nodes, and one that is being replaced does not
    interval: 1m
    input_series:
      - series: selvedge_service_without_backends{job="selvedge", instance="a", name="shop/db"}
        values: 1+0x20
      - series: selvedge_service_without_backends{job="selvedge", instance="b", name="shop/db"}
        values: 1+0x20
      - series: selvedge_service_without_backends{job="selvedge", instance="a", name="shop/web"}
        values: _x12 1 1 stale
    alert_rule_test:
      - eval_time: 15m
        alertname: SelvedgeServiceWithoutBackends
        exp_alerts:
          - exp_labels: {job: selvedge, name: shop/db, severity: warning}
            exp_annotations: {summary: "Service shop/db has no backend, and refuses its clients."}
