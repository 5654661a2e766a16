# Between them, these objects set every field of a stored spec, but for those that only Kubernetes
# can set. The only node is cordoned, so no pod is placed.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: high}
value: 1000
preemptionPolicy: Never
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: usual}
value: 1
globalDefault: true
---
apiVersion: berth.dev/v1alpha1
kind: Queue
metadata: {name: research}
spec: {guaranteed: {nvidia.com/gpu: 8}}
---
apiVersion: berth.dev/v1alpha1
kind: Queue
metadata: {name: vision}
spec:
  parent: research
  guaranteed: {nvidia.com/gpu: 8}
  limit: {nvidia.com/gpu: 16, gpu.berth.dev/H100: 4, cpu: 200}
  lendingLimit: {nvidia.com/gpu: 6}
  weight: 2.5
  topologyLevels: [block, rack]
  minRunTime: 10m
  reserveAfter: 1h
  budget: {gpuHours: 500, period: 7d}
  mode: Paused
  namespaces: [ml]
  groups: [vision]
  maxPriority: 100
---
apiVersion: berth.dev/v1alpha1
kind: Queue
metadata: {name: retired}
spec: {closed: true, mode: Draining}
---
apiVersion: v1
kind: Node
metadata:
  name: tainted
  labels: {nvidia.com/gpu.product: H100, nvidia.com/gpu.memory: "81920", rack: r1}
  annotations: {resources.berth.dev/licences: '{"seats": 2}'}
spec:
  unschedulable: true
  taints:
  - {key: pool, value: serving, effect: NoSchedule}
  - {key: old, effect: PreferNoSchedule}
  - {key: broken, effect: NoExecute}
status:
  allocatable: {cpu: 64, memory: 256Gi, ephemeral-storage: 100Gi, pods: 110, nvidia.com/gpu: 2, acme.io/fpga: 1}
---
apiVersion: berth.dev/v1alpha1
kind: ClusterPodAssignmentRule
metadata: {name: serving}
spec:
  order: -1
  targetLabels: {tier: serving}
  scheduling:
    mergeStrategy: Merge
    nodeSelector: {pool: serving}
    tolerations: [{key: pool, value: serving}]
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms: [{matchExpressions: [{key: rack, operator: Exists}]}]
---
apiVersion: berth.dev/v1alpha1
kind: PodAssignmentRule
metadata: {name: zoned, namespace: web}
spec:
  scheduling: {nodeSelector: {zone: a}}
---
apiVersion: berth.dev/v1alpha1
kind: QueueBinding
metadata: {name: train, namespace: ml}
spec:
  queue: vision
  minMember: 2
  priorityClassName: high
  topology: {required: zone, preferred: [block, rack]}
  replaceWithin: 7m
---
apiVersion: berth.dev/v1alpha1
kind: QueueBinding
metadata: {name: replicas, namespace: ml}
spec:
  queue: vision
  strategy: {type: EACH, perNode: 2, nodes: 4}
---
apiVersion: v1
kind: Namespace
metadata: {name: ml, labels: {team: vision}}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: local}
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: network}
provisioner: csi.example.com
volumeBindingMode: WaitForFirstConsumer
allowedTopologies: [{matchLabelExpressions: [{key: zone, values: [a, b]}]}]
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: free}
spec:
  storageClassName: local
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  local: {path: /mnt/free}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: rack, operator: In, values: [r1]}]}]}}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: taken}
spec:
  storageClassName: network
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOncePod]
  csi: {driver: csi.example.com, volumeHandle: taken}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: In, values: [a]}]}]}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: bound, namespace: ml, annotations: {pv.kubernetes.io/bind-completed: "yes"}}
spec: {storageClassName: network, volumeName: taken, accessModes: [ReadWriteOncePod], resources: {requests: {storage: 1Gi}}}
status: {phase: Bound}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: scratch, namespace: ml}
spec: {storageClassName: local, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: new, namespace: ml}
spec: {storageClassName: network, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: empty}
spec:
  containers: [{name: main, image: work}]
---
apiVersion: v1
kind: Pod
metadata:
  name: resources
  namespace: ml
  labels: {berth.dev/queue: vision, berth.dev/preemptible: "false"}
  annotations:
    berth.dev/duration: 90s
    berth.dev/checkpoint-every: 4h
    berth.dev/cpu-bind: "true"
    berth.dev/gpu-models: A100,H100
    berth.dev/not-gpu-models: PCIE
    resources.berth.dev/licences: '{"seats": 1}'
spec:
  priorityClassName: high
  terminationGracePeriodSeconds: 45
  overhead: {cpu: 100m}
  initContainers:
  - {name: fetch, image: work, resources: {limits: {nvidia.com/gpu: 1}}}
  - {name: proxy, image: work, restartPolicy: Always, resources: {limits: {berth.dev/gpu-memory: 1024}}}
  containers:
  - {name: main, image: work, resources: {limits: {cpu: 2, memory: 4Gi, ephemeral-storage: 1Gi, nvidia.com/gpu: 2, acme.io/fpga: 1}}}
  - {name: part, image: work, resources: {limits: {berth.dev/gpu-milli: 250}}}
  - {name: both, image: work, resources: {limits: {berth.dev/gpu-milli: 100, berth.dev/gpu-memory: 8192}}}
---
apiVersion: v1
kind: Pod
metadata: {name: constraints, namespace: ml, labels: {berth.dev/queue-binding: train}}
spec:
  nodeSelector: {zone: a}
  tolerations:
  - {key: pool, operator: Equal, value: serving, effect: NoSchedule}
  - {key: old, operator: Exists, effect: PreferNoSchedule}
  - {key: age, operator: Gt, value: "3", effect: NoExecute}
  - {key: risk, operator: Lt, value: "9"}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchExpressions:
          - {key: a, operator: In, values: [one, two]}
          - {key: b, operator: NotIn, values: [three]}
          - {key: c, operator: Exists}
          - {key: d, operator: DoesNotExist}
          - {key: e, operator: Gt, values: ["1"]}
          - {key: f, operator: Lt, values: ["9"]}
        - matchFields: [{key: metadata.name, operator: In, values: [n9]}]
      preferredDuringSchedulingIgnoredDuringExecution:
      - {weight: 7, preference: {matchExpressions: [{key: rack, operator: In, values: [r1]}]}}
  containers: [{name: main, image: work}]
---
apiVersion: v1
kind: Pod
metadata: {name: inter-pod, namespace: ml, labels: {app: db}}
spec:
  affinity:
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
      - topologyKey: zone
        labelSelector: {matchLabels: {app: cache}}
        namespaces: [web]
        namespaceSelector: {matchLabels: {team: vision}}
      preferredDuringSchedulingIgnoredDuringExecution:
      - {weight: 5, podAffinityTerm: {topologyKey: rack, labelSelector: {matchLabels: {app: cache}}}}
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
      - {topologyKey: host, labelSelector: {matchExpressions: [{key: app, operator: In, values: [db]}]}}
      preferredDuringSchedulingIgnoredDuringExecution:
      - {weight: 9, podAffinityTerm: {topologyKey: rack, labelSelector: {matchLabels: {app: db}}}}
  topologySpreadConstraints:
  - topologyKey: zone
    maxSkew: 2
    minDomains: 3
    whenUnsatisfiable: DoNotSchedule
    labelSelector: {matchLabels: {app: db}}
    nodeAffinityPolicy: Ignore
    nodeTaintsPolicy: Honor
  - {topologyKey: rack, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {app: db}}}
  volumes:
  - {name: bound, persistentVolumeClaim: {claimName: bound}}
  - {name: scratch, persistentVolumeClaim: {claimName: scratch}}
  - {name: new, persistentVolumeClaim: {claimName: new}}
  - {name: disk, iscsi: {targetPortal: "192.0.2.1:3260", iqn: "iqn.2001-04.com.example:disk", lun: 0, readOnly: true}}
  containers:
  - name: main
    image: work
    ports:
    - {containerPort: 80, hostPort: 8080}
    - {containerPort: 53, hostPort: 5353, protocol: UDP, hostIP: 127.0.0.7}
---
apiVersion: v1
kind: Pod
metadata: {name: gated}
spec:
  schedulingGates: [{name: example.com/approval}]
  containers: [{name: main, image: work}]
---
apiVersion: v1
kind: Pod
metadata: {name: missing-volume}
spec:
  volumes: [{name: data, persistentVolumeClaim: {claimName: nowhere}}]
  containers: [{name: main, image: work}]
---
apiVersion: v1
kind: Pod
metadata: {name: ruled, namespace: web, labels: {tier: serving}}
spec:
  containers: [{name: main, image: work}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gang
  namespace: ml
  labels: {berth.dev/queue: vision}
  annotations:
    berth.dev/min-member: "1"
    berth.dev/required-topology: zone
    berth.dev/preferred-topology: block,rack
    berth.dev/replace-within: 2m
spec:
  completions: 5
  parallelism: 2
  backoffLimit: 3
  activeDeadlineSeconds: 36000
  template:
    metadata: {labels: {app: gang}, annotations: {berth.dev/duration: 1h}}
    spec:
      priorityClassName: high
      containers: [{name: main, image: work, resources: {limits: {nvidia.com/gpu: 1}}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: suspended
  labels: {berth.dev/queue: research}
  annotations: {berth.dev/strategy: FILL, berth.dev/strategy-per-node: "2", berth.dev/strategy-nodes: "3"}
spec:
  suspend: true
  template:
    spec:
      containers: [{name: main, image: work}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: ruled, namespace: web}
spec:
  suspend: true
  template:
    metadata:
      labels: {tier: serving}
      annotations: {berth.dev/runs-for: 1m, berth.dev/submit-at: 2m}
    spec:
      priority: 7
      containers: [{name: main, image: work}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: prebound}
spec:
  suspend: true
  template:
    metadata:
      annotations: {berth.dev/devices: '[{"container": "main", "id": "gpu-1"}]'}
    spec:
      nodeName: tainted
      containers: [{name: main, image: work, resources: {limits: {nvidia.com/gpu: 1}}}]
