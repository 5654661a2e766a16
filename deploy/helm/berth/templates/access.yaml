apiVersion: v1
kind: ServiceAccount
metadata:
  name: berth-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "berth.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-operator
  labels: {{- include "berth.labels" . | nindent 4 }}
rules:
  - {apiGroups: [berth.dev], resources: [gpumanagers], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [berth.dev], resources: [gpumanagers/status], verbs: [patch]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [{{ .Release.Namespace | quote }}], verbs: [get]}
  # It grants rights that it does not hold itself, in these three roles alone.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [berth-kube-bridge, berth-agent, berth-gateway]
    verbs: [get, create, patch, delete, escalate, bind]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings]
    resourceNames: [berth-kube-bridge, berth-agent, berth-gateway]
    verbs: [get, create, patch, delete]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [berth]
    verbs: [get, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: berth-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "berth.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps, persistentvolumeclaims, resourcequotas, secrets, serviceaccounts, services], verbs: [get, create, patch, delete]}
  - {apiGroups: [apps], resources: [daemonsets, deployments, statefulsets], verbs: [get, create, patch, delete]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, create, patch, delete]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, create, patch, delete]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, create, patch, delete]}
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: berth-operator
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  labels: {{- include "berth.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: berth-operator}
subjects: [{kind: ServiceAccount, name: berth-operator, namespace: {{ $.Release.Namespace | quote }}}]
{{- end }}
