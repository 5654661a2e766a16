# It evicts a pod of before.yaml.
apiVersion: v1
kind: Pod
metadata: {name: owner, labels: {pool: declared, berth.dev/queue: vision}}
spec:
  priorityClassName: high
  containers: [{name: main, image: example.com/work, resources: {limits: {berth.dev/gpu-milli: 500}}}]
