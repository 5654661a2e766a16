{{- if .Values.gpuManager.create }}
{{- $pulling := dict "imagePullPolicy" .Values.image.pullPolicy "imagePullSecrets" .Values.imagePullSecrets }}
apiVersion: berth.dev/v1alpha1
kind: GPUManager
metadata:
  name: {{ .Values.gpuManager.name | quote }}
  labels: {{- include "berth.labels" . | nindent 4 }}
spec: {{ merge (deepCopy .Values.gpuManager.spec) $pulling | toJson }}
---
# The GPUManager must go while the operator is still there to remove what it installed.
apiVersion: batch/v1
kind: Job
metadata:
  name: berth-uninstall
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  template:
    spec:
      restartPolicy: OnFailure
      {{- include "berth.pod" . | nindent 6 }}
          args: [operator, uninstall, {{ .Values.gpuManager.name | quote }}]
{{- end }}
