# Queues belong to no namespace, so a RoleBinding to `view` does not give them. queueViewers does.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-view
  labels:
    {{- include "berth.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - {apiGroups: [berth.dev], resources: [queues, queuebindings, podassignmentrules], verbs: [get, list, watch]}
---
# A namespace's rules may be there to bind its tenants, so they cannot change them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-edit
  labels:
    {{- include "berth.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - {apiGroups: [berth.dev], resources: [queuebindings], verbs: [get, list, watch, create, update, patch, delete, deletecollection]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-queue-admin
  labels: {{- include "berth.labels" . | nindent 4 }}
rules:
  - apiGroups: [berth.dev]
    resources: [queues, queuebindings, podassignmentrules, clusterpodassignmentrules, nodeassignmentgroups, reservations]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-queue-viewer
  labels: {{- include "berth.labels" . | nindent 4 }}
rules:
  - {apiGroups: [berth.dev], resources: [queues, reservations], verbs: [get, list, watch]}
{{- with .Values.queueViewers }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-queue-viewer
  labels: {{- include "berth.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-queue-viewer}
subjects: {{ toJson . }}
{{- end }}
