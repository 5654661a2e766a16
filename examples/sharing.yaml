# Two teams share 16 GPUs. Vision borrows them all; after ten minutes speech wants its part back.
#
#   berth simulate -f examples/sharing.yaml

apiVersion: v1
kind: List
items:
- &node
  apiVersion: v1
  kind: Node
  metadata: {name: h100-1, labels: &labels {nvidia.com/gpu.product: H100}}
  status:
    allocatable: {cpu: 96, memory: 1Ti, nvidia.com/gpu: 8}
- <<: *node
  metadata: {name: h100-2, labels: *labels}
---
apiVersion: berth.dev/v1alpha1
kind: Queue
metadata: {name: research}
---
apiVersion: berth.dev/v1alpha1
kind: Queue
metadata: {name: vision}
spec:
  parent: research
  guaranteed: {nvidia.com/gpu: 4}
---
apiVersion: berth.dev/v1alpha1
kind: Queue
metadata: {name: speech}
spec:
  parent: research
  guaranteed: {nvidia.com/gpu: 4}
  weight: 3
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sweep
  labels: {berth.dev/queue: vision}
  annotations: {berth.dev/min-member: "1", berth.dev/duration: 1h}
spec:
  parallelism: 16
  template:
    spec:
      containers:
      - name: run
        image: example.com/vision/train
        resources:
          limits: {cpu: 8, nvidia.com/gpu: 1}
---
# Four of its GPUs are its guarantee, and the other four are within its share of the rest.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  labels: {berth.dev/queue: speech}
  annotations: {berth.dev/submit-at: 10m, berth.dev/duration: 30m}
spec:
  parallelism: 2
  template:
    spec:
      containers:
      - name: trainer
        image: example.com/speech/train
        resources:
          limits: {cpu: 32, nvidia.com/gpu: 4}
