# promtool test rules deploy/monitoring/alerts.test.yml
rule_files: [alerts.yml, kubernetes-alerts.yml]

tests:
  - name: a healthy cluster raises nothing
    interval: 1m
    input_series:
      - {series: 'berth_build_info{service="gateway"}', values: 1x90}
      - {series: 'berth_build_info{service="pod-assignment"}', values: 1x90}
      - {series: 'berth_build_info{service="queue-binding"}', values: 1x90}
      - {series: 'berth_build_info{service="allocator"}', values: 1x90}
      - {series: 'berth_build_info{service="device-registry"}', values: 1x90}
      - {series: 'berth_build_info{service="kube-bridge"}', values: 1x90}
      - {series: 'berth_kubernetes_failing_watches', values: 0x90}
      - {series: 'berth_kubernetes_unbound_pods', values: 0x69 8x5 0x14}
      - {series: 'berth_kubernetes_failed_calls_total{call="bind"}', values: 0x60 3x29}
      - {series: 'apiserver_admission_webhook_rejection_count{name="objects.berth.dev", error_type="no_error"}', values: 0+1x90}
      - {series: 'apiserver_admission_webhook_fail_open_count{name="other.example.com"}', values: 0+1x90}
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
      - {series: 'berth_kubernetes_failing_watches', values: 2x90}
      - {series: 'berth_kubernetes_unbound_pods', values: 8x90}
      - {series: 'berth_kubernetes_failed_calls_total{call="bind"}', values: 0+1x90}
      - {series: 'apiserver_admission_webhook_rejection_count{name="routed-pods.berth.dev", error_type="calling_webhook_error"}', values: 0+1x90}
      - {series: 'apiserver_admission_webhook_fail_open_count{name="pods.berth.dev"}', values: 0+1x90}
    promql_expr_test:
      - expr: count(ALERTS{alertname="BerthWebhookUnreachable"})
        eval_time: 80m
        exp_samples: [{value: 2}]
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 80m
        exp_samples: [{value: 14}]
      - expr: count(ALERTS{alertname="BerthServiceMissing"})
        eval_time: 80m
        exp_samples: [{value: 4}]
