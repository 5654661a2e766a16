image:
  # Built from the Dockerfile, and pushed where the cluster can pull it.
  repository: berth
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

operator:
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  nodeSelector: {}
  tolerations: []
  # Such as HTTPS_PROXY, for the clusters that the operator reaches by a kubeconfig.
  env: []
  podAnnotations: {}

# Who may read every Queue, such as {kind: Group, name: "system:authenticated"}.
queueViewers: []

# Needs the Prometheus Operator's CRDs.
serviceMonitor:
  create: false
  labels: {}

gpuManager:
  create: true
  name: berth
  # `kubectl explain gpumanager.spec` lists the fields.
  spec: {}
