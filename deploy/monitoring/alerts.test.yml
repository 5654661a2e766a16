# promtool test rules deploy/monitoring/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a healthy cluster raises nothing
    interval: 1m
    input_series:
      - {series: 'berth_build_info{service="gateway"}', values: 1x90}
      - {series: 'berth_build_info{service="pod-assignment"}', values: 1x90}
      - {series: 'berth_build_info{service="queue-binding"}', values: 1x90}
      - {series: 'berth_build_info{service="allocator"}', values: 1x90}
      - {series: 'berth_build_info{service="device-registry"}', values: 1x90}
      - {series: 'berth_dependency_up{dependency="nats"}', values: 1x90}
      - {series: 'berth_leader{instance="a"}', values: 1x90}
      - {series: 'berth_leader{instance="b"}', values: 0x90}
      - {series: 'berth_pending_pods{reason="Queued"}', values: 9x90}
      - {series: 'berth_batch_pods_count', values: 0+5x90}
      - {series: 'berth_gpus', values: 100x90}
      - {series: 'berth_gpus_stranded', values: 30x90}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 80m, exp_samples: []}

  - name: a sick one raises every alert
    interval: 1m
    input_series:
      - {series: 'berth_build_info{service="gateway"}', values: 1x90}
      - {series: 'berth_dependency_up{dependency="nats"}', values: 0x90}
      - {series: 'berth_leader', values: 0x90}
      - {series: 'berth_pending_pods{reason="Queued"}', values: 9x90}
      - {series: 'berth_pending_pods{reason="InsufficientGpu"}', values: 9x90}
      - {series: 'berth_commit_seconds_bucket{le="1"}', values: 0x90}
      - {series: 'berth_commit_seconds_bucket{le="4"}', values: 0+9x90}
      - {series: 'berth_commit_seconds_bucket{le="+Inf"}', values: 0+9x90}
      - {series: 'berth_commit_conflicts_total', values: 0+120x90}
      - {series: 'berth_http_request_seconds_count{status="503"}', values: 0+9x90}
      - {series: 'berth_longest_wait_seconds{queue="q"}', values: 30000x90}
      - {series: 'berth_gpus', values: 100x90}
      - {series: 'berth_gpus_stranded', values: 30x90}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 80m
        exp_samples: [{value: 9}]
      - expr: count(ALERTS{alertname="BerthServiceMissing"})
        eval_time: 80m
        exp_samples: [{value: 4}]
