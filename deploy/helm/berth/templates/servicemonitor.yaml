{{- /* After `--reuse-values`, a value that an older chart lacked has no default. */}}
{{- if (.Values.serviceMonitor).create }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: berth
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) (.Values.serviceMonitor.labels | default dict) (include "berth.labels" . | fromYaml) | toJson }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: berth}
  endpoints:
    # Otherwise the Service's name would replace the label `service`, which the alerts read.
    - {port: metrics, honorLabels: true}
{{- end }}
