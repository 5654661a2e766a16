# A small lab: four nodes, three teams, GPU shares, a gang that runs and one that waits.
# Its nodes and images are made up, so every pod selects `site: lab` to stay off real nodes.
#
#   berth apply -f examples/lab.yaml      or      berth simulate -f examples/lab.yaml

apiVersion: v1
kind: List
items:
- &a100
  apiVersion: v1
  kind: Node
  metadata:
    name: a100-1
    labels: &a100-labels {site: lab, nvidia.com/gpu.product: A100, nvidia.com/gpu.memory: "81920"}
  status:
    allocatable: {cpu: 96, memory: 1Ti, nvidia.com/gpu: 8}
- <<: *a100
  metadata: {name: a100-2, labels: *a100-labels}
- &l4
  apiVersion: v1
  kind: Node
  metadata:
    name: l4-1
    labels: &l4-labels {site: lab, nvidia.com/gpu.product: L4, nvidia.com/gpu.memory: "24576", pool: serving}
  spec:
    taints: [{key: pool, value: serving, effect: NoSchedule}]
  status:
    allocatable: {cpu: 32, memory: 128Gi, nvidia.com/gpu: 2}
- <<: *l4
  metadata: {name: l4-2, labels: *l4-labels}
---
apiVersion: berth.dev/v1alpha1
kind: Queue
metadata: {name: vision}
spec:
  limit: {nvidia.com/gpu: 12}
  namespaces: [vision]
---
apiVersion: berth.dev/v1alpha1
kind: Queue
metadata: {name: speech}
spec:
  limit: {nvidia.com/gpu: 4, cpu: 48}
  namespaces: [speech]
---
apiVersion: berth.dev/v1alpha1
kind: Queue
metadata: {name: serving}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: production}
value: 1000
---
# Sends every pod labelled tier=serving to the serving pool, so that its authors need not.
apiVersion: berth.dev/v1alpha1
kind: ClusterPodAssignmentRule
metadata: {name: serving-pool}
spec:
  targetLabels: {tier: serving}
  scheduling:
    mergeStrategy: Merge
    nodeSelector: {pool: serving}
    tolerations: [{key: pool, value: serving}]
---
# A gang: its three pods start together or not at all.
apiVersion: batch/v1
kind: Job
metadata:
  name: pretrain
  namespace: vision
  labels: {berth.dev/queue: vision}
spec:
  parallelism: 3
  completions: 3
  template:
    metadata:
      annotations: {berth.dev/duration: 2h}
    spec:
      nodeSelector: {site: lab}
      containers:
      - name: trainer
        image: example.com/vision/train
        resources:
          limits: {cpu: 24, memory: 192Gi, nvidia.com/gpu: 4}
---
# Another gang. It waits, holding nothing, until the first gives back the queue's GPUs.
apiVersion: batch/v1
kind: Job
metadata:
  name: finetune
  namespace: vision
  labels: {berth.dev/queue: vision}
spec:
  parallelism: 2
  completions: 2
  template:
    metadata:
      annotations: {berth.dev/duration: 45m}
    spec:
      nodeSelector: {site: lab}
      containers:
      - name: trainer
        image: example.com/vision/train
        resources:
          limits: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 2}
---
# A sweep: twelve runs on half a card each, four at a time, each free to start alone.
apiVersion: batch/v1
kind: Job
metadata:
  name: sweep
  namespace: speech
  labels: {berth.dev/queue: speech}
  annotations: {berth.dev/min-member: "1"}
spec:
  parallelism: 4
  completions: 12
  template:
    metadata:
      annotations: {berth.dev/duration: 20m}
    spec:
      nodeSelector: {site: lab}
      containers:
      - name: run
        image: example.com/speech/train
        resources:
          limits: {cpu: 4, memory: 16Gi, berth.dev/gpu-milli: 500}
---
# A share by memory: 20 GiB of a card, and no compute reserved.
apiVersion: v1
kind: Pod
metadata:
  name: notebook
  namespace: speech
  labels: {berth.dev/queue: speech}
spec:
  nodeSelector: {site: lab}
  containers:
  - name: jupyter
    image: example.com/notebook
    resources:
      limits: {cpu: 2, memory: 8Gi, berth.dev/gpu-memory: 20480}
---
apiVersion: v1
kind: List
items:
- &server
  apiVersion: v1
  kind: Pod
  metadata: &server-metadata
    name: captions
    namespace: serving
    labels: {berth.dev/queue: serving, tier: serving}
  spec:
    nodeSelector: {site: lab}
    priorityClassName: production
    containers:
    - name: server
      image: example.com/serve
      resources:
        limits: {cpu: 2, memory: 8Gi, berth.dev/gpu-milli: 250}
- <<: *server
  metadata: {<<: *server-metadata, name: search}
- <<: *server
  metadata: {<<: *server-metadata, name: translate}
