# For one fleet. Scrape each server's /metrics with a read-only token, and each gateway's /-/metrics.
groups:
  - name: moorage-server
    rules:
      - alert: MoorageHasNoLeader
        expr: absent(moorage_leader == 1)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No server leads, so nothing is placed or drained."}
      - alert: MoorageHasNoStandby
        expr: count(moorage_standby) > 1 and sum(moorage_standby) == 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "No standby has the fleet loaded, so a failover would be slow."}
      - alert: MoorageRefusesCalls
        expr: sum(rate(moorage_request_seconds_count{status=~"429|503"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A tenant or the server is at a limit. See moorage_open_calls."}
      - alert: MoorageCommitsFail
        expr: increase(moorage_failed_commits_total[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: "A commit failed. See the store's disk, and the server's log."}
      - alert: MoorageCommitsAreSlow
        expr: histogram_quantile(0.99, rate(moorage_commit_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Commits are slow, and every answer waits for one."}
      - alert: MoorageMassSilence
        expr: moorage_braked_pools > 0
        labels: {severity: critical}
        annotations: {summary: "Over half of a pool is silent. If that is real, run moorage node release-brake."}
      - alert: MoorageNodesAreDown
        expr: moorage_nodes{status="down"} > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} nodes are down."}
      - alert: MoorageWorkloadsAreLost
        expr: moorage_workloads{state="lost"} > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} workloads are on nodes that are down. Fence those that are off."}
      - alert: MoorageDrainsDoNotEnd
        expr: moorage_drains{state="draining"} > 0
        for: 6h
        labels: {severity: warning}
        annotations: {summary: "Something has been draining for six hours. moorage node drained NAME says why."}
      - alert: MoorageQueueDoesNotEmpty
        expr: moorage_workloads{state="queued"} > 0
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "The queue has not been empty for an hour. moorage workload queue says why."}
      - alert: MoorageIsNearlyFull
        expr: moorage_charged / moorage_allocatable > 0.95
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Over 95% of the fleet's {{ $labels.resource }} is booked."}
  - name: moorage-gateway
    rules:
      - alert: MoorageWorkerIsDown
        expr: moorage_gateway_up == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The worker {{ $labels.worker }} is out of service."}
      - alert: MoorageWorkerKeepsFailing
        expr: increase(moorage_gateway_ejections_total[10m]) > 3
        labels: {severity: warning}
        annotations: {summary: "The worker {{ $labels.worker }} can be reached, and keeps failing its requests."}
      - alert: MoorageSplitsFail
        expr: rate(moorage_gateway_splits_failed_total[10m]) > 0.1 * rate(moorage_gateway_splits_total[10m])
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Decoders compute prompts that prefillers should hand them. See the gateway's log."}
      - alert: MoorageGatewayRefuses
        expr: rate(moorage_gateway_own_errors_total{status=~"429|5.."}[5m]) > 0.1
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A gateway is answering {{ $labels.status }}."}
      - alert: MoorageGatewayHasLostItsServer
        expr: moorage_gateway_following == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A gateway uses its last known workers, and blocks their drains."}
