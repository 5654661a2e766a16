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

gpuManager:
  create: true
  name: berth
  # `kubectl explain gpumanager.spec` lists the fields.
  spec: {}
