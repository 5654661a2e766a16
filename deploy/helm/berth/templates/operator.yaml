apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "berth.labels" . | nindent 4 }}
spec:
  replicas: 1
  # Two versions at once would undo each other's work.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "berth.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "berth.labels" . | nindent 8 }}
      annotations: {{ .Values.operator.podAnnotations | default dict | toJson }}
    spec:
      {{- include "berth.pod" . | nindent 6 }}
          args: [serve, operator]
          env:
            - {name: BERTH_OPERATOR_IMAGE, value: {{ include "berth.image" . | quote }}}
            - {name: BERTH_OPERATOR_NAMESPACE, value: {{ .Release.Namespace | quote }}}
            - {name: BERTH_MONITOR_LISTEN, value: "[::]:7421"}
            {{- range .Values.operator.env }}
            - {{ toJson . }}
            {{- end }}
          ports: [{name: metrics, containerPort: 7421}]
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 3, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
