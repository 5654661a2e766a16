# In the form of `kubectl get nodes,pods -A -o yaml --show-managed-fields`.
apiVersion: v1
items:
- apiVersion: v1
  kind: Node
  metadata:
    annotations:
      node.alpha.kubernetes.io/ttl: "0"
    creationTimestamp: "2026-03-02T08:15:00Z"
    labels:
      kubernetes.io/hostname: gpu-1
      node-role.kubernetes.io/worker: ""
      nvidia.com/gpu.memory: "23034"
      nvidia.com/gpu.product: NVIDIA-L4
    name: gpu-1
    resourceVersion: "88120"
    uid: 6f1c1f0e-52a1-4c55-9d0c-3f6f5a0b7a11
  spec:
    podCIDR: 192.0.2.0/24
  status:
    allocatable:
      attachable-volumes-csi: "39"
      cpu: 7910m
      ephemeral-storage: "95491281146"
      hugepages-2Mi: "0"
      memory: 31482564Ki
      nvidia.com/gpu: "2"
      pods: "110"
    capacity:
      cpu: "8"
      memory: 32499396Ki
      nvidia.com/gpu: "2"
      pods: "110"
    conditions:
    - lastHeartbeatTime: "2026-03-09T10:00:00Z"
      lastTransitionTime: "2026-03-02T08:15:20Z"
      reason: KubeletReady
      status: "True"
      type: Ready
    daemonEndpoints:
      kubeletEndpoint:
        Port: 10250
    images:
    - names:
      - example.com/serve:1
      sizeBytes: 7340032000
    nodeInfo:
      architecture: amd64
      bootID: ""
      kubeletVersion: v1.34.3
- apiVersion: v1
  kind: Pod
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"apiVersion":"v1","kind":"Pod"}
    creationTimestamp: "2026-03-09T09:00:00Z"
    generateName: serving-
    generation: 1
    managedFields:
    - apiVersion: v1
      fieldsType: FieldsV1
      fieldsV1:
        f:spec:
          f:containers:
            k:{"name":"server"}:
              .: {}
      manager: kube-controller-manager
    name: serving
    namespace: shop
    ownerReferences:
    - apiVersion: apps/v1
      controller: true
      kind: ReplicaSet
      name: serving
      uid: 0b0f7a3c-7d1e-4d0b-8a55-1d2c3b4a5f60
    uid: 9a0f7a3c-7d1e-4d0b-8a55-1d2c3b4a5f61
  spec:
    containers:
    - image: example.com/serve:1
      name: server
      ports:
      - containerPort: 8080
        hostPort: 8080
        protocol: TCP
      readinessProbe:
        httpGet:
          port: 8080
      resources:
        limits:
          nvidia.com/gpu: "1"
        requests:
          cpu: 500m
          nvidia.com/gpu: "1"
    nodeName: gpu-1
    preemptionPolicy: PreemptLowerPriority
    priority: 1000
    priorityClassName: not-in-this-file
    schedulerName: default-scheduler
    securityContext: {}
    tolerations:
    - effect: NoExecute
      key: node.kubernetes.io/not-ready
      operator: Exists
      tolerationSeconds: 300
    volumes:
    - name: kube-api-access
      projected:
        defaultMode: 420
        sources:
        - serviceAccountToken:
            expirationSeconds: 3607
            path: token
  status:
    phase: Running
    qosClass: Burstable
- apiVersion: v1
  kind: Pod
  metadata:
    name: done
    namespace: shop
  spec:
    containers:
    - name: main
      resources:
        limits:
          nvidia.com/gpu: "1"
    nodeName: gpu-1
  status:
    phase: Succeeded
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: null
    name: waiting
    namespace: shop
  spec:
    containers:
    - name: main
      resources:
        limits:
          nvidia.com/gpu: "1"
    priority: 0
  status:
    conditions:
    - lastProbeTime: null
      status: "False"
      type: PodScheduled
    phase: Pending
kind: List
metadata:
  resourceVersion: ""
