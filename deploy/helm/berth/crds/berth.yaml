# Berth's CustomResourceDefinitions. `berth crds` prints this file.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.berth.dev
spec:
  group: berth.dev
  scope: Cluster
  names:
    kind: Queue
    plural: queues
    shortNames: [q]
    categories: [berth]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Parent, type: string, jsonPath: .spec.parent}
        - {name: State, type: string, jsonPath: .status.state}
        - {name: GPUs, type: string, jsonPath: '.status.used.nvidia\.com/gpu'}
        - {name: Guaranteed, type: string, jsonPath: '.status.guaranteed.nvidia\.com/gpu'}
        - {name: Limit, type: string, jsonPath: '.spec.limit.nvidia\.com/gpu'}
        - {name: Running, type: integer, jsonPath: .status.running}
        - {name: Pending, type: integer, jsonPath: .status.pending}
        - {name: Refused, type: string, jsonPath: .status.refused}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A share of the cluster, in a tree of such shares.
          type: object
          properties:
            spec:
              type: object
              default: {}
              properties:
                parent:
                  description: The queue above it.
                  type: string
                  maxLength: 253
                  pattern: '^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$'
                guaranteed:
                  description: What it can always take back from borrowers.
                  type: object
                  additionalProperties:
                    x-kubernetes-preserve-unknown-fields: true
                    minimum: 0
                    pattern: '^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                limit:
                  description: The most that it and the queues below it may use.
                  type: object
                  additionalProperties:
                    x-kubernetes-preserve-unknown-fields: true
                    minimum: 0
                    pattern: '^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                lendingLimit:
                  description: The most of its guarantee that others may use while it is idle.
                  type: object
                  additionalProperties:
                    x-kubernetes-preserve-unknown-fields: true
                    minimum: 0
                    pattern: '^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                weight:
                  description: Its share of what is left over; 1 if absent.
                  type: number
                  minimum: 0
                namespaces:
                  description: Who may use it; all if empty.
                  type: array
                  items: {type: string, maxLength: 63, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'}
                reserveAfter:
                  description: A group that has waited this long has room held for it; 5m if absent.
                  type: string
                  pattern: '^(0|([0-9]+(\.[0-9]+)? ?[a-zµ]+ ?)+)$'
                topologyLevels:
                  description: Node label keys, widest first. Each names a domain only within the one before.
                  type: array
                  maxItems: 8
                  items: {type: string}
                minRunTime:
                  description: Its pods are not evicted before they have run this long.
                  type: string
                  pattern: '^(0|([0-9]+(\.[0-9]+)? ?[a-zµ]+ ?)+)$'
                closed:
                  description: Nothing more starts in it.
                  type: boolean
                mode:
                  description: Paused starts nothing, and Draining also evicts what runs.
                  type: string
                  enum: [Active, Paused, Draining]
                groups:
                  description: Off Kubernetes, the Unix and single sign-on groups whose members may use it.
                  type: array
                  items: {type: string}
                maxPriority:
                  description: A higher priority counts as this.
                  type: integer
                  format: int32
                budget:
                  description: GPU time for each period, past which it has no guarantee.
                  type: object
                  required: [gpuHours, period]
                  properties:
                    gpuHours: {type: number, minimum: 0}
                    period:
                      description: From 1s to 92d.
                      type: string
                      pattern: '^(0|([0-9]+(\.[0-9]+)? ?[a-zµ]+ ?)+)$'
            status:
              type: object
              properties:
                state: {type: string}
                guaranteed: {type: object, additionalProperties: {type: string}}
                share: {type: object, additionalProperties: {type: string}}
                used: {type: object, additionalProperties: {type: string}}
                demand: {type: object, additionalProperties: {type: string}}
                running: {type: integer}
                pending: {type: integer}
                gpuHoursSpent: {type: number}
                refused: {type: string, description: Why Berth does not take the spec as it stands.}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queuebindings.berth.dev
spec:
  group: berth.dev
  scope: Namespaced
  names:
    kind: QueueBinding
    plural: queuebindings
    shortNames: [qb]
    categories: [berth]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Queue, type: string, jsonPath: .spec.queue}
        - {name: Min, type: integer, jsonPath: .spec.minMember}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Scheduled, type: integer, jsonPath: .status.scheduled}
        - {name: Pending, type: integer, jsonPath: .status.pending}
        - {name: Refused, type: string, jsonPath: .status.refused}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Ties one job to a queue. Its pods are a gang.
          type: object
          properties:
            spec:
              type: object
              default: {}
              x-kubernetes-validations:
                - rule: '!(has(self.strategy) && has(self.topology))'
                  message: a strategy cannot be combined with a topology, which also chooses the nodes
              properties:
                queue:
                  description: Its queue.
                  type: string
                  default: default
                  maxLength: 253
                  pattern: '^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$'
                minMember:
                  description: So many pods are placed together or not at all. Further ones are elastic.
                  type: integer
                  default: 1
                  minimum: 1
                  maximum: 20000
                priorityClassName:
                  description: Without it, its members' highest priority counts.
                  type: string
                  maxLength: 253
                  pattern: '^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$'
                topology:
                  type: object
                  properties:
                    required:
                      description: A node label whose value all its nodes must share.
                      type: string
                    preferred:
                      description: A node label whose value they had better share, or a list of them, widest first.
                      x-kubernetes-preserve-unknown-fields: true
                replaceWithin:
                  description: How long the rest wait for a lost member's replacement; 5m if absent.
                  type: string
                  pattern: '^(0|([0-9]+(\.[0-9]+)? ?[a-zµ]+ ?)+)$'
                strategy:
                  description: How its pods are spread over the nodes.
                  type: object
                  required: [type]
                  properties:
                    type: {type: string, enum: [AUTO, GLOBAL, DRAINED, EACH, FILL]}
                    perNode: {type: integer, minimum: 0}
                    nodes: {type: integer, minimum: 0}
                resources:
                  description: What the whole job asks. It is only a note.
                  type: object
                  additionalProperties:
                    x-kubernetes-preserve-unknown-fields: true
                    minimum: 0
                    pattern: '^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                jobRef:
                  description: The object that it was made for.
                  type: object
                  properties:
                    apiVersion: {type: string}
                    kind: {type: string}
                    namespace: {type: string}
                    name: {type: string}
                    uid: {type: string}
            status:
              type: object
              properties:
                phase: {type: string}
                scheduled: {type: integer}
                pending: {type: integer}
                refused: {type: string, description: Why Berth does not take the spec as it stands.}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podassignmentrules.berth.dev
spec:
  group: berth.dev
  scope: Namespaced
  names:
    kind: PodAssignmentRule
    plural: podassignmentrules
    shortNames: [par, pars]
    categories: [berth]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Order, type: integer, jsonPath: .spec.order}
        - {name: Strategy, type: string, jsonPath: .spec.scheduling.mergeStrategy}
        - {name: Pods, type: integer, jsonPath: .status.matchingPods}
        - {name: Refused, type: string, jsonPath: .status.refused}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Sets the node selector, affinity or tolerations of a namespace's new pods.
          type: object
          properties:
            spec:
              type: object
              default: {}
              properties:
                order:
                  description: Lower applies first; then cluster rules before a namespace's; then by name.
                  type: integer
                  format: int32
                targetLabels:
                  description: A pod must have all of these. None matches every pod.
                  type: object
                  additionalProperties: {type: string}
                scheduling:
                  type: object
                  properties:
                    mergeStrategy: {type: string, enum: ['', OverwriteAll, Merge]}
                    nodeSelector: {type: object, additionalProperties: {type: string}}
                    affinity:
                      type: object
                      properties:
                        nodeAffinity: {type: object, x-kubernetes-preserve-unknown-fields: true}
                        podAffinity: {type: object, x-kubernetes-preserve-unknown-fields: true}
                        podAntiAffinity: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    tolerations:
                      type: array
                      items:
                        type: object
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [Equal, Exists]}
                          value: {type: string}
                          effect: {type: string, enum: ['', NoSchedule, PreferNoSchedule, NoExecute]}
                          tolerationSeconds: {type: integer}
            status:
              type: object
              properties:
                matchingPods: {type: integer}
                refused: {type: string, description: Why Berth does not take the spec as it stands.}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterpodassignmentrules.berth.dev
spec:
  group: berth.dev
  scope: Cluster
  names:
    kind: ClusterPodAssignmentRule
    plural: clusterpodassignmentrules
    shortNames: [cpar, cpars]
    categories: [berth]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Order, type: integer, jsonPath: .spec.order}
        - {name: Strategy, type: string, jsonPath: .spec.scheduling.mergeStrategy}
        - {name: Pods, type: integer, jsonPath: .status.matchingPods}
        - {name: Refused, type: string, jsonPath: .status.refused}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Sets the node selector, affinity or tolerations of new pods in any namespace.
          type: object
          properties:
            spec:
              type: object
              default: {}
              properties:
                order:
                  description: Lower applies first; then cluster rules before a namespace's; then by name.
                  type: integer
                  format: int32
                targetLabels:
                  description: A pod must have all of these. None matches every pod.
                  type: object
                  additionalProperties: {type: string}
                scheduling:
                  type: object
                  properties:
                    mergeStrategy: {type: string, enum: ['', OverwriteAll, Merge]}
                    nodeSelector: {type: object, additionalProperties: {type: string}}
                    affinity:
                      type: object
                      properties:
                        nodeAffinity: {type: object, x-kubernetes-preserve-unknown-fields: true}
                        podAffinity: {type: object, x-kubernetes-preserve-unknown-fields: true}
                        podAntiAffinity: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    tolerations:
                      type: array
                      items:
                        type: object
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [Equal, Exists]}
                          value: {type: string}
                          effect: {type: string, enum: ['', NoSchedule, PreferNoSchedule, NoExecute]}
                          tolerationSeconds: {type: integer}
            status:
              type: object
              properties:
                matchingPods: {type: integer}
                refused: {type: string, description: Why Berth does not take the spec as it stands.}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeassignmentgroups.berth.dev
spec:
  group: berth.dev
  scope: Cluster
  names:
    kind: NodeAssignmentGroup
    plural: nodeassignmentgroups
    shortNames: [nag, nags]
    categories: [berth]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Nodes, type: integer, jsonPath: .status.nodes}
        - {name: Refused, type: string, jsonPath: .status.refused}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Labels, and may taint, a share of some nodes, for rules to select.
          type: object
          properties:
            metadata:
              type: object
              properties:
                name: {type: string, maxLength: 63}
            spec:
              type: object
              default: {}
              properties:
                targetLabels:
                  description: A node must have all of these.
                  type: object
                  additionalProperties: {type: string}
                assignments:
                  description: Served in order. Each gets the larger of its number and its percentage.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string, maxLength: 63, pattern: '^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$'}
                      mode: {type: string, enum: [LabelOnly, LabelAndTaint]}
                      taintEffect: {type: string, enum: [NoSchedule, PreferNoSchedule, NoExecute]}
                      numDesired: {type: integer, minimum: 0}
                      percentDesired: {type: integer, minimum: 0, maximum: 100}
                defaultAssignment:
                  description: For the nodes that are left.
                  type: object
                  required: [name]
                  properties:
                    name: {type: string, maxLength: 63, pattern: '^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$'}
                    mode: {type: string, enum: [LabelOnly, LabelAndTaint]}
                    taintEffect: {type: string, enum: [NoSchedule, PreferNoSchedule, NoExecute]}
            status:
              type: object
              properties:
                nodes: {type: integer}
                assignments: {type: object, additionalProperties: {type: integer}}
                refused: {type: string, description: Why Berth does not take the spec as it stands.}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpumanagers.berth.dev
spec:
  group: berth.dev
  scope: Cluster
  names:
    kind: GPUManager
    plural: gpumanagers
    shortNames: [gm]
    categories: [berth]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Cluster, type: string, jsonPath: .spec.clusterName}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Version, type: string, jsonPath: .status.version}
        - {name: Reason, type: string, jsonPath: .status.reason}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Installs Berth in one cluster.
          type: object
          properties:
            spec:
              type: object
              default: {}
              description: An empty one is a trial install, with a Postgres and a NATS of its own.
              x-kubernetes-validations:
                - rule: has(self.clusterName) == has(oldSelf.clusterName) && (!has(self.clusterName) || self.clusterName == oldSelf.clusterName)
                  message: clusterName cannot change
              properties:
                clusterName: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$', description: 'A Secret in the operator''s namespace, with the key kubeconfig. Without it, this cluster.'}
                version: {type: string, pattern: '^[A-Za-z0-9_][-A-Za-z0-9_.]{0,127}$', description: The image's tag. Without it the operator's own.}
                image: {type: string, maxLength: 512, pattern: '^[a-z0-9][-a-zA-Z0-9._/:@]*[a-zA-Z0-9_]$', description: Without it the operator's own.}
                imagePullPolicy: {type: string, enum: [Always, IfNotPresent, Never]}
                imagePullSecrets:
                  type: array
                  items: {type: object, required: [name], properties: {name: {type: string}}}
                replicas: {type: integer, minimum: 1, maximum: 16, description: Of each service; 1 if absent.}
                nodeSelector: {type: object, additionalProperties: {type: string}}
                tolerations:
                  type: array
                  items:
                    type: object
                    properties:
                      key: {type: string}
                      operator: {type: string, enum: [Equal, Exists]}
                      value: {type: string}
                      effect: {type: string, enum: ['', NoSchedule, PreferNoSchedule, NoExecute]}
                      tolerationSeconds: {type: integer}
                resources:
                  description: Of each service.
                  type: object
                  properties:
                    requests:
                      type: object
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                        minimum: 0
                        pattern: '^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                    limits:
                      type: object
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                        minimum: 0
                        pattern: '^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                agent:
                  type: object
                  properties:
                    nodeSelector: {type: object, additionalProperties: {type: string}}
                    tolerations:
                      type: array
                      items:
                        type: object
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [Equal, Exists]}
                          value: {type: string}
                          effect: {type: string, enum: ['', NoSchedule, PreferNoSchedule, NoExecute]}
                          tolerationSeconds: {type: integer}
                    resources:
                      type: object
                      properties:
                        requests:
                          type: object
                          additionalProperties:
                            x-kubernetes-preserve-unknown-fields: true
                            minimum: 0
                            pattern: '^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                        limits:
                          type: object
                          additionalProperties:
                            x-kubernetes-preserve-unknown-fields: true
                            minimum: 0
                            pattern: '^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                    runtimeClassName: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$', description: The one with NVIDIA's container runtime if that is not the default.}
                    kubeletDir: {type: string, pattern: '^(/[^/]+)+$', description: /var/lib/kubelet if absent.}
                postgres:
                  type: object
                  x-kubernetes-validations:
                    - rule: '!has(self.secretName) || !(has(self.image) || has(self.storage) || has(self.storageClassName))'
                      message: with secretName the operator runs no Postgres, so the other fields do not apply
                  properties:
                    secretName: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$', description: A Secret whose key url names an outside Postgres.}
                    image: {type: string, maxLength: 512, pattern: '^[a-z0-9][-a-zA-Z0-9._/:@]*[a-zA-Z0-9_]$'}
                    storage: {type: string, pattern: '^[1-9][0-9]*[MGT]i?$', description: 10Gi if absent.}
                    storageClassName: {type: string}
                nats:
                  type: object
                  x-kubernetes-validations:
                    - rule: '!(has(self.secretName) && has(self.image))'
                      message: with secretName the operator runs no NATS, so image does not apply
                  properties:
                    secretName: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$', description: A Secret whose key url names an outside NATS.}
                    image: {type: string, maxLength: 512, pattern: '^[a-z0-9][-a-zA-Z0-9._/:@]*[a-zA-Z0-9_]$'}
                oidc:
                  type: object
                  properties:
                    secretName: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$', description: 'A Secret with the key client-secret, ca.crt or both, for the provider of oidc_issuer.'}
                dataPolicy: {type: string, enum: [Keep, Delete], description: What becomes of its own Postgres's volume on removal; Keep if absent.}
                settings:
                  description: As `berth config` names them.
                  type: object
                  properties:
                    log: {type: string}
                    log_format: {type: string, enum: [text, json]}
                    policy: {type: string, enum: [room, best-fit, spread, fgd]}
                    batch_size: {type: integer, minimum: 1, maximum: 2048}
                    hold_percent: {type: number, minimum: 0, maximum: 100}
                    calls_per_second: {type: integer, minimum: 1, format: int32}
                    trace_url: {type: string, pattern: '^https?://'}
                    enforce_rules: {type: boolean}
                    allow_plain_http: {type: boolean}
                    status_writes_per_second: {type: integer, minimum: 1, format: int32}
                    route_namespaces: {type: array, items: {type: string}}
                    route_schedulers: {type: array, items: {type: string}}
                    admin_groups: {type: array, items: {type: string, pattern: '^sso:'}}
                    user_groups: {type: array, items: {type: string, pattern: '^sso:'}}
                    viewer_groups: {type: array, items: {type: string, pattern: '^sso:'}}
                    login_lasts: {type: string, pattern: '^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$'}
                    oidc_issuer: {type: string, pattern: '^https?://'}
                    oidc_client_id: {type: string}
                    oidc_scopes: {type: array, items: {type: string}}
                    oidc_name_claim: {type: string}
                    oidc_groups_claim: {type: string}
                    oidc_account_claim: {type: string}
                    fake_gpus: {type: string, pattern: '^[1-9][0-9]*x[-A-Za-z0-9]+(:[1-9][0-9]*)?$'}
                    node_pods: {type: integer, minimum: 1, format: int32}
                    history: {type: string, pattern: '^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$'}
                    usage_history: {type: string, pattern: '^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$'}
                    change_history: {type: string, pattern: '^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$'}
                    node_silent_after: {type: string, pattern: '^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$'}
                    node_lost_after: {type: string, pattern: '^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$'}
                    bind_deadline: {type: string, pattern: '^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$'}
                    gpu_fault_hold: {type: string, pattern: '^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$'}
            status:
              type: object
              properties:
                phase: {type: string}
                reason: {type: string}
                retryCount: {type: integer}
                observedGeneration: {type: integer}
                version: {type: string, description: The one that was last ready.}
                image: {type: string}
                conditions:
                  type: array
                  items:
                    type: object
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer}
                      lastTransitionTime: {type: string, format: date-time}
