# promtool test rules alerts_test.yaml
rule_files: [alerts.yaml]
tests:
  - name: the leader is lost, and the standby never loads
    interval: 1m
    input_series:
      - {series: 'moorage_leader{instance="a"}', values: 1x4 0x30}
      - {series: 'moorage_standby{instance="a"}', values: "0x34"}
      - {series: 'moorage_standby{instance="b"}', values: 1x4 0x30}
    alert_rule_test:
      - {eval_time: 4m, alertname: MoorageHasNoLeader}
      - eval_time: 7m
        alertname: MoorageHasNoLeader
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No server leads, so nothing is placed or drained."}
      - {eval_time: 15m, alertname: MoorageHasNoStandby}
      - eval_time: 25m
        alertname: MoorageHasNoStandby
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No standby has the fleet loaded, so a failover would be slow."}
  - name: a lone server needs no standby
    interval: 1m
    input_series:
      - {series: moorage_standby, values: "0x30"}
    alert_rule_test:
      - {eval_time: 25m, alertname: MoorageHasNoStandby}
