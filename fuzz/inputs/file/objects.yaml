apiVersion: berth.dev/v1alpha1
kind: Queue
metadata: {name: q}
spec: {limit: &gpus {nvidia.com/gpu: 2}, guaranteed: *gpus, weight: 1.5, budget: {gpuHours: 5, period: 7d}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: j, labels: {berth.dev/queue: q}}
spec: {parallelism: 2, template: {spec: {containers: [{name: c, resources: {limits: {cpu: 1, berth.dev/gpu-milli: 250}}}]}}}
