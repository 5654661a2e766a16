# Prometheus alert rules for a Berth on Kubernetes, to load beside alerts.yml.
groups:
  - name: berth-kubernetes
    rules:
      - alert: BerthKubeBridgeMissing
        expr: absent(berth_build_info{service="kube-bridge"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No kube-bridge is running.
          description: Running pods keep running, but no pod is bound and no workload is resumed.

      - alert: BerthCannotWatchKubernetes
        expr: max(berth_kubernetes_failing_watches) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: kube-bridge cannot watch pods or nodes.
          description: Nothing is scheduled. `berth status` names each right that it lacks.

      - alert: BerthKubernetesCallsFail
        expr: sum by (call) (rate(berth_kubernetes_failed_calls_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: kube-bridge's calls of the kind "{{ $labels.call }}" keep failing.
          description: Its log has the API server's answers. Look at its rights, and at other admission webhooks.

      - alert: BerthPodsStayUnbound
        expr: sum(berth_kubernetes_unbound_pods) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Placed pods are not being bound.
          description: They hold their cards meanwhile. Look at their Events and their volumes.

      # The webhook cannot count the calls that never reach it, so this needs the API server's metrics.
      - alert: BerthWebhookUnreachable
        expr: >-
          sum by (name) (rate(apiserver_admission_webhook_rejection_count{name=~".+[.]berth[.]dev", error_type="calling_webhook_error"}[2m])) > 0
          or sum by (name) (rate(apiserver_admission_webhook_fail_open_count{name=~".+[.]berth[.]dev"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The API server cannot call the webhook {{ $labels.name }}.
          description: Routed pods and shares are refused. Look at pod-assignment, and at any firewall in front of it.
