# One of each kind that is stored. `scripts/make-release-fixture` applies this, and then after.yaml.
{apiVersion: v1, kind: Node, metadata: {name: declared, labels: {pool: declared}}, status: {allocatable: {cpu: 16, nvidia.com/gpu: 4}}}
---
{apiVersion: berth.dev/v1alpha1, kind: Queue, metadata: {name: lab}, spec: {budget: {gpuHours: 500, period: 7d}}}
---
{apiVersion: berth.dev/v1alpha1, kind: Queue, metadata: {name: vision}, spec: {parent: lab, guaranteed: {nvidia.com/gpu: 2}}}
---
{apiVersion: berth.dev/v1alpha1, kind: Queue, metadata: {name: speech}, spec: {mode: Paused}}
---
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: high}, value: 100}
---
apiVersion: berth.dev/v1alpha1
kind: ClusterPodAssignmentRule
metadata: {name: declared}
spec: {targetLabels: {pool: declared}, scheduling: {nodeSelector: {pool: declared}}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: borrower}
spec:
  parallelism: 2
  completions: 2
  template:
    metadata: {labels: {pool: declared}}
    spec:
      terminationGracePeriodSeconds: 0
      containers: [{name: main, image: example.com/work, resources: {limits: {nvidia.com/gpu: 2}}}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: gang, labels: {berth.dev/queue: speech}}
spec:
  parallelism: 2
  completions: 2
  template:
    metadata: {labels: {pool: declared}}
    spec:
      containers: [{name: main, image: example.com/work, resources: {limits: {cpu: 1}}}]
