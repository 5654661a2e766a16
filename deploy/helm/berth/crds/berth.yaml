# Berth's CustomResourceDefinitions. `berth crds` prints this file.
# Generated from crates/kube/src/crd by `UPDATE_CRDS=1 cargo test -p berth-kube`.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.berth.dev
spec:
  group: berth.dev
  names:
    categories:
    - berth
    kind: Queue
    plural: queues
    shortNames:
    - q
    singular: queue
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.parent
      name: Parent
      type: string
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.used.nvidia\.com/gpu
      name: GPUs
      type: string
    - jsonPath: .status.guaranteed.nvidia\.com/gpu
      name: Guaranteed
      type: string
    - jsonPath: .spec.limit.nvidia\.com/gpu
      name: Limit
      type: string
    - jsonPath: .status.running
      name: Running
      type: integer
    - jsonPath: .status.pending
      name: Pending
      type: integer
    - jsonPath: .status.refused
      name: Refused
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A share of the cluster, in a tree of such shares.
        properties:
          spec:
            default: {}
            properties:
              budget:
                description: GPU time for each period, past which it has no guarantee.
                properties:
                  gpuHours:
                    minimum: 0.0
                    type: number
                  period:
                    description: From 1s to 92d.
                    pattern: ^(0|([0-9]+(\.[0-9]+)? ?[a-zµ]+ ?)+)$
                    type: string
                required:
                - gpuHours
                - period
                type: object
              closed:
                description: Nothing more starts in it.
                type: boolean
              flavors:
                description: The nodes that its pods may use.
                items:
                  properties:
                    name:
                      type: string
                    nodeLabels:
                      additionalProperties:
                        type: string
                      type: object
                    resources:
                      description: It is for the pods that ask for any of these; for all if empty.
                      items:
                        type: string
                      type: array
                    tolerations:
                      items:
                        properties:
                          effect:
                            enum:
                            - ""
                            - NoSchedule
                            - PreferNoSchedule
                            - NoExecute
                            type: string
                          key:
                            type: string
                          operator:
                            enum:
                            - Equal
                            - Exists
                            type: string
                          tolerationSeconds:
                            type: integer
                          value:
                            type: string
                        type: object
                      type: array
                  type: object
                type: array
              groups:
                description: Off Kubernetes, the Unix and single sign-on groups whose members may use it.
                items:
                  type: string
                type: array
              guaranteed:
                additionalProperties:
                  minimum: 0.0
                  pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                  x-kubernetes-preserve-unknown-fields: true
                description: What it can always take back from borrowers.
                type: object
              idle:
                description: When a pod's GPUs count as idle, and what follows. Its parent's if absent.
                properties:
                  action:
                    description: With Evict or Stop, the pod gives way when other work waits for its room.
                    enum:
                    - Warn
                    - Evict
                    - Stop
                    type: string
                  below:
                    description: Percent busy; 1 if absent.
                    maximum: 50.0
                    minimum: 1.0
                    type: integer
                  for:
                    description: 30m if absent.
                    pattern: ^(0|([0-9]+(\.[0-9]+)? ?[a-zµ]+ ?)+)$
                    type: string
                type: object
              lendingLimit:
                additionalProperties:
                  minimum: 0.0
                  pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                  x-kubernetes-preserve-unknown-fields: true
                description: The most of its guarantee that others may use while it is idle.
                type: object
              limit:
                additionalProperties:
                  minimum: 0.0
                  pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                  x-kubernetes-preserve-unknown-fields: true
                description: The most that it and the queues below it may use.
                type: object
              localQueues:
                description: Other names of it, each for the work of one namespace.
                items:
                  properties:
                    name:
                      maxLength: 253
                      pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$
                      type: string
                    namespace:
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                  required:
                  - name
                  - namespace
                  type: object
                type: array
              maxPriority:
                description: A higher priority counts as this.
                format: int32
                type: integer
              minRunTime:
                description: Its pods are not evicted before they have run this long.
                pattern: ^(0|([0-9]+(\.[0-9]+)? ?[a-zµ]+ ?)+)$
                type: string
              mode:
                description: Paused starts nothing, and Draining also evicts what runs.
                enum:
                - Active
                - Paused
                - Draining
                type: string
              namespaceSelector:
                description: The namespaces with these labels may use it too.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          type: string
                        operator:
                          type: string
                        values:
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
              namespaces:
                description: Who may use it; all if empty.
                items:
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  type: string
                type: array
              order:
                description: With Strict, a group that cannot start holds up those behind it.
                enum:
                - BestEffort
                - Strict
                type: string
              parent:
                description: The queue above it.
                maxLength: 253
                pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$
                type: string
              preemption:
                description: Whom its groups may evict. Each field is its parent's if absent.
                properties:
                  forFairShare:
                    description: Of what other queues borrow, to get its fair share.
                    enum:
                    - Any
                    - LowerPriority
                    - Never
                    type: string
                  forGuarantee:
                    description: Of what other queues borrow, to get its guarantee.
                    enum:
                    - Any
                    - LowerPriority
                    - Never
                    type: string
                  withinQueue:
                    description: LowerPriority, or Never.
                    enum:
                    - Any
                    - LowerPriority
                    - Never
                    type: string
                type: object
              reserveAfter:
                description: A group that has waited this long has room held for it; 5m if absent.
                pattern: ^(0|([0-9]+(\.[0-9]+)? ?[a-zµ]+ ?)+)$
                type: string
              topologyLevels:
                description: Node label keys, widest first. Each names a domain only within the one before.
                items:
                  type: string
                maxItems: 8
                type: array
              usageHalfLife:
                description: >-
                  Its children take turns by what they have borrowed in the past, halved every
                  such period.
                pattern: ^(0|([0-9]+(\.[0-9]+)? ?[a-zµ]+ ?)+)$
                type: string
              weight:
                description: Its share of what is left over; 1 if absent.
                minimum: 0.0
                type: number
            type: object
          status:
            properties:
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  type: object
                type: array
              demand:
                additionalProperties:
                  type: string
                type: object
              gpuHoursSpent:
                type: number
              guaranteed:
                additionalProperties:
                  type: string
                type: object
              observedGeneration:
                type: integer
              pending:
                type: integer
              refused:
                description: Why Berth does not take the spec as it stands.
                type: string
              running:
                type: integer
              share:
                additionalProperties:
                  type: string
                type: object
              standing:
                description: What its weight is scaled by for its past usage, from 1 for none.
                type: number
              state:
                type: string
              used:
                additionalProperties:
                  type: string
                type: object
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queuebindings.berth.dev
spec:
  group: berth.dev
  names:
    categories:
    - berth
    kind: QueueBinding
    plural: queuebindings
    shortNames:
    - qb
    singular: queuebinding
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.queue
      name: Queue
      type: string
    - jsonPath: .spec.minMember
      name: Min
      type: integer
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.scheduled
      name: Scheduled
      type: integer
    - jsonPath: .status.pending
      name: Pending
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Scheduled")].reason
      name: Reason
      type: string
    - jsonPath: .status.refused
      name: Refused
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Ties one job to a queue. Its pods are a gang.
        properties:
          spec:
            default: {}
            properties:
              jobRef:
                description: The object that it was made for.
                properties:
                  apiVersion:
                    type: string
                  kind:
                    type: string
                  name:
                    type: string
                  namespace:
                    type: string
                  uid:
                    type: string
                type: object
              minMember:
                default: 1
                description: So many pods are placed together or not at all. Further ones are elastic.
                maximum: 20000.0
                minimum: 1.0
                type: integer
              minPerRole:
                additionalProperties:
                  type: integer
                description: >-
                  How many pods of each role must be among them. A pod's role is its label
                  berth.dev/role.
                type: object
              priorityClassName:
                description: Without it, its members' highest priority counts.
                maxLength: 253
                pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$
                type: string
              queue:
                default: default
                description: Its queue.
                maxLength: 253
                pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$
                type: string
              replaceWithin:
                description: How long the rest wait for a lost member's replacement; 5m if absent.
                pattern: ^(0|([0-9]+(\.[0-9]+)? ?[a-zµ]+ ?)+)$
                type: string
              resources:
                additionalProperties:
                  minimum: 0.0
                  pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                  x-kubernetes-preserve-unknown-fields: true
                description: What the whole job asks. It is only a note.
                type: object
              strategy:
                description: How its pods are spread over the nodes.
                properties:
                  nodes:
                    minimum: 0.0
                    type: integer
                  perNode:
                    minimum: 0.0
                    type: integer
                  type:
                    enum:
                    - AUTO
                    - GLOBAL
                    - DRAINED
                    - EACH
                    - FILL
                    type: string
                required:
                - type
                type: object
              topology:
                properties:
                  preferred:
                    description: A node label whose value they had better share, or a list of them, widest first.
                    x-kubernetes-preserve-unknown-fields: true
                  required:
                    description: A node label whose value all its nodes must share.
                    type: string
                type: object
            type: object
            x-kubernetes-validations:
            - message: a strategy cannot be combined with a topology, which also chooses the nodes
              rule: "!(has(self.strategy) && has(self.topology))"
          status:
            properties:
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  type: object
                type: array
              observedGeneration:
                type: integer
              pending:
                type: integer
              phase:
                type: string
              refused:
                description: Why Berth does not take the spec as it stands.
                type: string
              scheduled:
                type: integer
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podassignmentrules.berth.dev
spec:
  group: berth.dev
  names:
    categories:
    - berth
    kind: PodAssignmentRule
    plural: podassignmentrules
    shortNames:
    - par
    - pars
    singular: podassignmentrule
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.order
      name: Order
      type: integer
    - jsonPath: .spec.scheduling.mergeStrategy
      name: Strategy
      type: string
    - jsonPath: .status.matchingPods
      name: Pods
      type: integer
    - jsonPath: .status.refused
      name: Refused
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Sets the node selector, affinity or tolerations of a namespace's new pods.
        properties:
          spec:
            default: {}
            properties:
              order:
                description: Lower applies first; then cluster rules before a namespace's; then by name.
                format: int32
                type: integer
              scheduling:
                properties:
                  affinity:
                    properties:
                      nodeAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      podAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      podAntiAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  mergeStrategy:
                    enum:
                    - ""
                    - OverwriteAll
                    - Merge
                    type: string
                  nodeSelector:
                    additionalProperties:
                      type: string
                    type: object
                  tolerations:
                    items:
                      properties:
                        effect:
                          enum:
                          - ""
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                        key:
                          type: string
                        operator:
                          enum:
                          - Equal
                          - Exists
                          type: string
                        tolerationSeconds:
                          type: integer
                        value:
                          type: string
                      type: object
                    type: array
                type: object
              targetLabels:
                additionalProperties:
                  type: string
                description: A pod must have all of these. None matches every pod.
                type: object
            type: object
          status:
            properties:
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  type: object
                type: array
              matchingPods:
                type: integer
              observedGeneration:
                type: integer
              refused:
                description: Why Berth does not take the spec as it stands.
                type: string
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterpodassignmentrules.berth.dev
spec:
  group: berth.dev
  names:
    categories:
    - berth
    kind: ClusterPodAssignmentRule
    plural: clusterpodassignmentrules
    shortNames:
    - cpar
    - cpars
    singular: clusterpodassignmentrule
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.order
      name: Order
      type: integer
    - jsonPath: .spec.scheduling.mergeStrategy
      name: Strategy
      type: string
    - jsonPath: .status.matchingPods
      name: Pods
      type: integer
    - jsonPath: .status.refused
      name: Refused
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Sets the node selector, affinity or tolerations of new pods in any namespace.
        properties:
          spec:
            default: {}
            properties:
              order:
                description: Lower applies first; then cluster rules before a namespace's; then by name.
                format: int32
                type: integer
              scheduling:
                properties:
                  affinity:
                    properties:
                      nodeAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      podAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      podAntiAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  mergeStrategy:
                    enum:
                    - ""
                    - OverwriteAll
                    - Merge
                    type: string
                  nodeSelector:
                    additionalProperties:
                      type: string
                    type: object
                  tolerations:
                    items:
                      properties:
                        effect:
                          enum:
                          - ""
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                        key:
                          type: string
                        operator:
                          enum:
                          - Equal
                          - Exists
                          type: string
                        tolerationSeconds:
                          type: integer
                        value:
                          type: string
                      type: object
                    type: array
                type: object
              targetLabels:
                additionalProperties:
                  type: string
                description: A pod must have all of these. None matches every pod.
                type: object
            type: object
          status:
            properties:
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  type: object
                type: array
              matchingPods:
                type: integer
              observedGeneration:
                type: integer
              refused:
                description: Why Berth does not take the spec as it stands.
                type: string
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: reservations.berth.dev
spec:
  group: berth.dev
  names:
    categories:
    - berth
    kind: Reservation
    plural: reservations
    shortNames:
    - resv
    singular: reservation
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .spec.queue
      name: Queue
      type: string
    - jsonPath: .spec.start
      name: Start
      type: string
    - jsonPath: .status.end
      name: End
      type: string
    - jsonPath: .status.running
      name: Running
      type: integer
    - jsonPath: .status.refused
      name: Refused
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Books room for a future window. The room is lent until it is needed.
        properties:
          spec:
            default: {}
            properties:
              count:
                description: How many members it has. Each is on one node.
                minimum: 1.0
                type: integer
              duration:
                pattern: ^(0|([0-9]+(\.[0-9]+)? ?[a-zµ]+ ?)+)$
                type: string
              maintenance:
                description: Nobody may use its nodes.
                type: boolean
              nodeSelector:
                additionalProperties:
                  type: string
                description: Its nodes must have these labels.
                type: object
              nodes:
                description: The nodes that it may be on; all if empty.
                items:
                  type: string
                type: array
              queue:
                description: Who may use it, and who is charged.
                maxLength: 253
                pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$
                type: string
              resources:
                additionalProperties:
                  minimum: 0.0
                  pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                  x-kubernetes-preserve-unknown-fields: true
                description: For each member.
                type: object
              start:
                description: Such as 2027-01-11T09:00:00Z.
                type: string
            type: object
          status:
            properties:
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  type: object
                type: array
              end:
                type: string
              members:
                type: integer
              missing:
                description: How many members have no node.
                type: integer
              nodes:
                description: Where it would be if it were needed now.
                items:
                  type: string
                type: array
              observedGeneration:
                type: integer
              refused:
                description: Why Berth does not take the spec as it stands.
                type: string
              running:
                type: integer
              state:
                description: Booked, Active, Short, Ended or Refused.
                type: string
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeassignmentgroups.berth.dev
spec:
  group: berth.dev
  names:
    categories:
    - berth
    kind: NodeAssignmentGroup
    plural: nodeassignmentgroups
    shortNames:
    - nag
    - nags
    singular: nodeassignmentgroup
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.nodes
      name: Nodes
      type: integer
    - jsonPath: .status.refused
      name: Refused
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Labels, and may taint, a share of some nodes, for rules to select.
        properties:
          metadata:
            properties:
              name:
                maxLength: 63
                type: string
            type: object
          spec:
            default: {}
            properties:
              assignments:
                description: Served in order. Each gets the larger of its number and its percentage.
                items:
                  properties:
                    mode:
                      enum:
                      - LabelOnly
                      - LabelAndTaint
                      type: string
                    name:
                      maxLength: 63
                      pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                      type: string
                    numDesired:
                      minimum: 0.0
                      type: integer
                    percentDesired:
                      maximum: 100.0
                      minimum: 0.0
                      type: integer
                    taintEffect:
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                  required:
                  - name
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              defaultAssignment:
                description: For the nodes that are left.
                properties:
                  mode:
                    enum:
                    - LabelOnly
                    - LabelAndTaint
                    type: string
                  name:
                    maxLength: 63
                    pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                    type: string
                  taintEffect:
                    enum:
                    - NoSchedule
                    - PreferNoSchedule
                    - NoExecute
                    type: string
                required:
                - name
                type: object
              targetLabels:
                additionalProperties:
                  type: string
                description: A node must have all of these.
                type: object
            type: object
          status:
            properties:
              assignments:
                additionalProperties:
                  type: integer
                type: object
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  type: object
                type: array
              nodes:
                type: integer
              observedGeneration:
                type: integer
              refused:
                description: Why Berth does not take the spec as it stands.
                type: string
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpumanagers.berth.dev
spec:
  group: berth.dev
  names:
    categories:
    - berth
    kind: GPUManager
    plural: gpumanagers
    shortNames:
    - gm
    singular: gpumanager
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterName
      name: Cluster
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .status.reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Installs Berth in one cluster.
        properties:
          spec:
            default: {}
            description: An empty one is a trial install, with a Postgres and a NATS of its own.
            properties:
              agent:
                properties:
                  kubeletDir:
                    description: /var/lib/kubelet if absent.
                    pattern: ^(/[^/]+)+$
                    type: string
                  nodeSelector:
                    additionalProperties:
                      type: string
                    type: object
                  podAnnotations:
                    additionalProperties:
                      type: string
                    type: object
                  priorityClassName:
                    description: system-node-critical if absent.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  resources:
                    properties:
                      limits:
                        additionalProperties:
                          minimum: 0.0
                          pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                          x-kubernetes-preserve-unknown-fields: true
                        type: object
                      requests:
                        additionalProperties:
                          minimum: 0.0
                          pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                          x-kubernetes-preserve-unknown-fields: true
                        type: object
                    type: object
                  runtimeClassName:
                    description: Needed only where the agent cannot find NVIDIA's driver on the node by itself.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  tolerations:
                    items:
                      properties:
                        effect:
                          enum:
                          - ""
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                        key:
                          type: string
                        operator:
                          enum:
                          - Equal
                          - Exists
                          type: string
                        tolerationSeconds:
                          type: integer
                        value:
                          type: string
                      type: object
                    type: array
                type: object
              clusterName:
                description: >-
                  A Secret in the operator's namespace, with the key kubeconfig. Without it, this
                  cluster.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
              dataPolicy:
                description: What becomes of its own Postgres's volume on removal; Keep if absent.
                enum:
                - Keep
                - Delete
                type: string
              env:
                description: Of each service, such as OTEL_EXPORTER_OTLP_ENDPOINT or HTTPS_PROXY.
                items:
                  properties:
                    name:
                      type: string
                    value:
                      type: string
                    valueFrom:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  type: object
                type: array
              image:
                description: Without it the operator's own.
                maxLength: 512
                pattern: ^[a-z0-9][-a-zA-Z0-9._/:@]*[a-zA-Z0-9_]$
                type: string
              imagePullPolicy:
                enum:
                - Always
                - IfNotPresent
                - Never
                type: string
              imagePullSecrets:
                items:
                  properties:
                    name:
                      type: string
                  required:
                  - name
                  type: object
                type: array
              nats:
                properties:
                  image:
                    maxLength: 512
                    pattern: ^[a-z0-9][-a-zA-Z0-9._/:@]*[a-zA-Z0-9_]$
                    type: string
                  secretName:
                    description: A Secret whose key url names an outside NATS.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                type: object
                x-kubernetes-validations:
                - message: with secretName the operator runs no NATS, so image does not apply
                  rule: "!(has(self.secretName) && has(self.image))"
              nodeSelector:
                additionalProperties:
                  type: string
                type: object
              notices:
                properties:
                  secretName:
                    description: "A Secret with the key url: the webhook that is told when work starts, ends, is evicted or idles."
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                type: object
              oidc:
                properties:
                  secretName:
                    description: >-
                      A Secret with the key client-secret, ca.crt or both, for the provider of
                      oidc_issuer.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                type: object
              podAnnotations:
                additionalProperties:
                  type: string
                description: Of each service.
                type: object
              postgres:
                properties:
                  image:
                    maxLength: 512
                    pattern: ^[a-z0-9][-a-zA-Z0-9._/:@]*[a-zA-Z0-9_]$
                    type: string
                  secretName:
                    description: A Secret whose key url names an outside Postgres.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  storage:
                    description: 10Gi if absent.
                    pattern: ^[1-9][0-9]*[MGT]i?$
                    type: string
                  storageClassName:
                    type: string
                type: object
                x-kubernetes-validations:
                - message: with secretName the operator runs no Postgres, so the other fields do not apply
                  rule: "!has(self.secretName) || !(has(self.image) || has(self.storage) || has(self.storageClassName))"
              priorityClassName:
                description: Of the services, Postgres and NATS; system-cluster-critical if absent.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
              replicas:
                description: Of each service; 1 if absent.
                maximum: 16.0
                minimum: 1.0
                type: integer
              resources:
                description: Of each service.
                properties:
                  limits:
                    additionalProperties:
                      minimum: 0.0
                      pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                      x-kubernetes-preserve-unknown-fields: true
                    type: object
                  requests:
                    additionalProperties:
                      minimum: 0.0
                      pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                      x-kubernetes-preserve-unknown-fields: true
                    type: object
                type: object
              settings:
                description: As `berth config` names them.
                properties:
                  admin_groups:
                    items:
                      pattern: "^sso:"
                      type: string
                    type: array
                  admission_deadline:
                    pattern: ^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$
                    type: string
                  allow_plain_http:
                    type: boolean
                  batch_size:
                    maximum: 2048.0
                    minimum: 1.0
                    type: integer
                  bind_deadline:
                    pattern: ^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$
                    type: string
                  calls_per_second:
                    format: int32
                    minimum: 1.0
                    type: integer
                  change_history:
                    pattern: ^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$
                    type: string
                  enforce_rules:
                    type: boolean
                  fake_gpus:
                    pattern: ^[1-9][0-9]*x[-A-Za-z0-9]+(:[1-9][0-9]*)?$
                    type: string
                  gpu_cap:
                    type: boolean
                  gpu_context_memory:
                    pattern: ^[0-9]+(Mi|Gi)$
                    type: string
                  gpu_fault_hold:
                    pattern: ^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$
                    type: string
                  gpu_injection:
                    enum:
                    - cdi
                    - toolkit
                    - mounts
                    type: string
                  gpu_overrun_margin:
                    pattern: ^[0-9]+(Mi|Gi)$
                    type: string
                  history:
                    pattern: ^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$
                    type: string
                  hold_percent:
                    maximum: 100.0
                    minimum: 0.0
                    type: number
                  log:
                    type: string
                  log_format:
                    enum:
                    - text
                    - json
                    type: string
                  login_lasts:
                    pattern: ^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$
                    type: string
                  moves_per_hour:
                    format: int32
                    minimum: 0.0
                    type: integer
                  node_lost_after:
                    pattern: ^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$
                    type: string
                  node_pods:
                    format: int32
                    minimum: 1.0
                    type: integer
                  node_silent_after:
                    pattern: ^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$
                    type: string
                  oidc_account_claim:
                    type: string
                  oidc_client_id:
                    type: string
                  oidc_groups_claim:
                    type: string
                  oidc_issuer:
                    pattern: ^https?://
                    type: string
                  oidc_name_claim:
                    type: string
                  oidc_scopes:
                    items:
                      type: string
                    type: array
                  policy:
                    enum:
                    - room
                    - best-fit
                    - spread
                    - fgd
                    type: string
                  provisioning_class:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  resume_for_autoscaler:
                    type: boolean
                  route_namespaces:
                    items:
                      type: string
                    type: array
                  route_schedulers:
                    items:
                      type: string
                    type: array
                  status_writes_per_second:
                    format: int32
                    minimum: 1.0
                    type: integer
                  stop_overruns:
                    type: boolean
                  trace_url:
                    pattern: ^https?://
                    type: string
                  usage_half_life:
                    pattern: ^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$
                    type: string
                  usage_history:
                    pattern: ^([0-9]+(\.[0-9]+)? ?[a-z]+ ?)+$
                    type: string
                  user_groups:
                    items:
                      pattern: "^sso:"
                      type: string
                    type: array
                  viewer_groups:
                    items:
                      pattern: "^sso:"
                      type: string
                    type: array
                  xid_actions:
                    pattern: ^( *[0-9]+ *= *(ignore|hold|reset|reboot) *(,|$))+$
                    type: string
                type: object
              tls:
                properties:
                  secretName:
                    description: >-
                      A Secret with the gateway's tls.crt, tls.key and ca.crt. Agents call the
                      gateway as berth-gateway.NAMESPACE.svc.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                type: object
              tolerations:
                items:
                  properties:
                    effect:
                      enum:
                      - ""
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                    key:
                      type: string
                    operator:
                      enum:
                      - Equal
                      - Exists
                      type: string
                    tolerationSeconds:
                      type: integer
                    value:
                      type: string
                  type: object
                type: array
              version:
                description: The image's tag. Without it the operator's own.
                pattern: ^[A-Za-z0-9_][-A-Za-z0-9_.]{0,127}$
                type: string
              workloadKinds:
                description: Further kinds of workload. kube-bridge is granted the rights that they need.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
            type: object
            x-kubernetes-validations:
            - message: clusterName cannot change
              rule: >-
                has(self.clusterName) == has(oldSelf.clusterName) && (!has(self.clusterName) ||
                self.clusterName == oldSelf.clusterName)
          status:
            properties:
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  type: object
                type: array
              image:
                type: string
              observedGeneration:
                type: integer
              phase:
                type: string
              reason:
                type: string
              retryCount:
                type: integer
              version:
                description: The one that was last ready.
                type: string
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
