# Prometheus alert rules for one Berth.
groups:
  - name: berth
    rules:
      - alert: BerthServiceMissing
        expr: >-
          absent(berth_build_info{service="gateway"}) or
          absent(berth_build_info{service="pod-assignment"}) or
          absent(berth_build_info{service="queue-binding"}) or
          absent(berth_build_info{service="allocator"}) or
          absent(berth_build_info{service="device-registry"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No {{ $labels.service }} is running.
          description: Placed pods keep their places, but new work may be refused or may wait.

      - alert: BerthDependencyDown
        expr: berth_dependency_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.dependency }}."
          description: It keeps trying, and goes on by itself once it can.

      - alert: BerthHasNoLeader
        expr: max(berth_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No queue-binding leads.
          description: Nothing is being placed. Look at its logs, and at Postgres.

      - alert: BerthPlacementStalled
        expr: >-
          sum(berth_pending_pods{reason="Queued"}) > 0
          unless sum(rate(berth_batch_pods_count[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Pods are queued, and no allocator is taking batches.
          description: Look at the logs of the leading queue-binding, which say what holds it up.

      - alert: BerthCommitsSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(berth_commit_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Commits take more than a second.
          description: Look at Postgres's disk, and for transactions that hold locks.

      - alert: BerthCommitConflicts
        expr: sum(rate(berth_commit_conflicts_total[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Plans keep failing their last check.
          description: Nothing is overbooked, but work is wasted. Run `berth audit`.

      - alert: BerthGatewayErrors
        expr: >-
          sum(rate(berth_http_request_seconds_count{status=~"5.."}[5m]))
          / sum(rate(berth_http_request_seconds_count[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than 5% of calls fail.
          description: Run `berth status` to see which service is down.

      - alert: BerthPodWaitsLong
        expr: berth_longest_wait_seconds > 6 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A pod has waited more than six hours in queue "{{ $labels.queue }}".
          description: Run `berth get pods -A -o wide` to see why.

      - alert: BerthGpusStranded
        expr: >-
          sum(berth_gpus_stranded) / sum(berth_gpus) > 0.15
          and sum(berth_pending_pods{reason=~"Insufficient.*|GangDoesNotFit"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Over 15% of the GPUs are idle but unusable, while pods wait for room.
          description: Their nodes lack CPU or memory, or their holes are too small for the pods that arrive.
