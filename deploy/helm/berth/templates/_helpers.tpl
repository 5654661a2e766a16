{{- define "berth.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "berth.labels" -}}
app.kubernetes.io/name: berth-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* What the operator's pod and the hook's have in common. It ends inside their one container. */}}
{{- define "berth.pod" -}}
serviceAccountName: berth-operator
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.operator.nodeSelector }}
tolerations: {{ toJson .Values.operator.tolerations }}
containers:
  - name: operator
    image: {{ include "berth.image" . | quote }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    resources: {{ toJson .Values.operator.resources }}
    securityContext:
      runAsNonRoot: true
      runAsUser: 65532
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
{{- end }}
