# Each pod fits only one node, so the placements do not depend on how the pods are batched.
apiVersion: v1
kind: Node
metadata: {name: full, labels: {host: full}}
status: {allocatable: {nvidia.com/gpu: 2}}
---
apiVersion: v1
kind: Node
metadata: {name: shared, labels: {host: shared, nvidia.com/gpu.product: T4, nvidia.com/gpu.memory: "16000"}}
status: {allocatable: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}}
---
apiVersion: v1
kind: Node
metadata: {name: busy, labels: {host: busy}}
status: {allocatable: {nvidia.com/gpu: 2}}
---
apiVersion: v1
kind: Node
metadata: {name: lost, labels: {host: lost}}
status: {allocatable: {nvidia.com/gpu: 1}}
---
apiVersion: berth.dev/v1alpha1
kind: Queue
metadata: {name: impatient}
spec: {reserveAfter: 1ms}
---
apiVersion: berth.dev/v1alpha1
kind: QueueBinding
metadata: {name: pair}
spec: {minMember: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: victim
  labels: {berth.dev/queue-binding: pair, app: victim}
  annotations: {berth.dev/checkpoint-every: 4h}
spec:
  nodeSelector: {host: full}
  terminationGracePeriodSeconds: 3600
  containers: [{name: main, image: work, resources: {limits: {nvidia.com/gpu: 1}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: resized
  labels: {berth.dev/preemptible: "false"}
  annotations: {berth.dev/cpu-bind: "true", resources.berth.dev/licences: '{"seats": 1}'}
spec:
  nodeSelector: {host: shared}
  containers:
  - name: main
    image: work
    ports: [{containerPort: 80, hostPort: 8080}]
    resources: {limits: {cpu: 2, memory: 4Gi, berth.dev/gpu-milli: 500}}
---
apiVersion: v1
kind: Pod
metadata:
  name: prebound
  annotations:
    berth.dev/duration: 2h
    berth.dev/devices: '[{"container": "main", "id": "gpu-1"}]'
spec:
  nodeName: busy
  containers: [{name: main, image: work, resources: {limits: {nvidia.com/gpu: 1}}}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: retried}
spec:
  template:
    spec:
      nodeSelector: {host: lost}
      containers: [{name: main, image: work, resources: {limits: {nvidia.com/gpu: 1}}}]
