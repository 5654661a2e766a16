# The kinds of workload that Berth knows. docs/workloads.md describes a row's fields.

- kind: Job
  apiVersion: batch/v1
  resource: jobs
  gang: WithQueue
  suspend: /spec/suspend
  endsIf: {/status/completionTime: "*"}
  podSets:
    - template: /spec/template
      count: [/spec/parallelism]
      atMost: /spec/completions
      completed: /status/succeeded

- kind: JobSet
  apiVersion: jobset.x-k8s.io/v1alpha2
  resource: jobsets
  suspend: /spec/suspend
  nameLabel: jobset.sigs.k8s.io/jobset-name
  roleLabel: jobset.sigs.k8s.io/replicatedjob-name
  podSets: &replicated-jobs
    - each: /spec/replicatedJobs
      role: name
      owner: template
      template: template/spec/template
      count: [template/spec/parallelism]
      atMost: template/spec/completions
      times: replicas
      startsLaterIf:
        dependsOn/0: "*"
        /spec/startupPolicy/startupPolicyOrder: InOrder
        /metadata/annotations/alpha.jobset.sigs.k8s.io~1exclusive-topology: "*"

- kind: TrainJob
  apiVersion: trainer.kubeflow.org/v1alpha1
  resource: trainjobs
  suspend: /spec/suspend
  nameLabel: jobset.sigs.k8s.io/jobset-name
  roleLabel: jobset.sigs.k8s.io/replicatedjob-name
  podSetsIn: JobSet
  podSets: *replicated-jobs

- kind: LeaderWorkerSet
  apiVersion: leaderworkerset.x-k8s.io/v1
  resource: leaderworkersets
  groups: {count: /spec/replicas, label: leaderworkerset.sigs.k8s.io/group-index}
  nameLabel: leaderworkerset.sigs.k8s.io/name
  roleLabel: leaderworkerset.sigs.k8s.io/worker-index
  podSets:
    - name: leader
      roleValue: "0"
      template: /spec/leaderWorkerTemplate/leaderTemplate
      defaultTemplate: /spec/leaderWorkerTemplate/workerTemplate
    - name: worker
      roleValue: "*"
      template: /spec/leaderWorkerTemplate/workerTemplate
      count: [/spec/leaderWorkerTemplate/size]
      less: 1
      startsLaterIf:
        /spec/startupPolicy: LeaderReady
        /metadata/annotations/leaderworkerset.sigs.k8s.io~1exclusive-topology: "*"

- &kubeflow
  kind: PyTorchJob
  apiVersion: kubeflow.org/v1
  resource: pytorchjobs
  suspend: /spec/runPolicy/suspend
  queue: /spec/runPolicy/schedulingPolicy/queue
  priorityClassName: /spec/runPolicy/schedulingPolicy/priorityClass
  minimum: [/spec/runPolicy/schedulingPolicy/minAvailable, /spec/elasticPolicy/minReplicas]
  nameLabel: training.kubeflow.org/job-name
  roleLabel: training.kubeflow.org/replica-type
  podSets: [{each: /spec/pytorchReplicaSpecs, template: template, count: [replicas]}]
- <<: *kubeflow
  kind: TFJob
  resource: tfjobs
  podSets: [{each: /spec/tfReplicaSpecs, template: template, count: [replicas]}]
- <<: *kubeflow
  kind: JAXJob
  resource: jaxjobs
  podSets: [{each: /spec/jaxReplicaSpecs, template: template, count: [replicas]}]
- <<: *kubeflow
  kind: XGBoostJob
  resource: xgboostjobs
  podSets: [{each: /spec/xgbReplicaSpecs, template: template, count: [replicas]}]
- <<: *kubeflow
  kind: PaddleJob
  resource: paddlejobs
  podSets: [{each: /spec/paddleReplicaSpecs, template: template, count: [replicas]}]
- <<: *kubeflow
  kind: MXJob
  resource: mxjobs
  podSets: [{each: /spec/mxReplicaSpecs, template: template, count: [replicas]}]
- <<: *kubeflow
  kind: MPIJob
  resource: mpijobs
  podSets: &mpi
    - name: launcher
      template: /spec/mpiReplicaSpecs/Launcher/template
      startsLaterIf: {/spec/launcherCreationPolicy: WaitForWorkersReady}
    - name: worker
      template: /spec/mpiReplicaSpecs/Worker/template
      count: [/spec/mpiReplicaSpecs/Worker/replicas]
- <<: *kubeflow
  kind: MPIJob
  apiVersion: kubeflow.org/v2beta1
  resource: mpijobs
  roleLabel: training.kubeflow.org/job-role
  podSets: *mpi

- &ray
  kind: RayCluster
  apiVersion: ray.io/v1
  resource: rayclusters
  suspend: /spec/suspend
  roleLabel: ray.io/group
  podSets:
    - {name: headgroup, template: /spec/headGroupSpec/template}
    - &ray-workers
      each: /spec/workerGroupSpecs
      role: groupName
      template: template
      count: [replicas, minReplicas]
      atMost: maxReplicas
      times: numOfHosts
      minimum: minReplicas
      minimumIf: {/spec/enableInTreeAutoscaling: true}
      skipIf: {suspend: true}
- <<: *ray
  kind: RayJob
  resource: rayjobs
  # KubeRay fails a RayJob that is suspended without this.
  suspendIf: {/spec/shutdownAfterJobFinishes: true}
  endsIf: {/status/endTime: "*"}
  podSets:
    - {name: headgroup, template: /spec/rayClusterSpec/headGroupSpec/template}
    - <<: *ray-workers
      each: /spec/rayClusterSpec/workerGroupSpecs
      minimumIf: {/spec/rayClusterSpec/enableInTreeAutoscaling: true}
- kind: RayService
  apiVersion: ray.io/v1
  resource: rayservices
  roleLabel: ray.io/group
  podSets:
    - {name: headgroup, template: /spec/rayClusterConfig/headGroupSpec/template}
    - <<: *ray-workers
      each: /spec/rayClusterConfig/workerGroupSpecs
      minimumIf: {/spec/rayClusterConfig/enableInTreeAutoscaling: true}

# On Kubernetes its pods are the gang of the PodGroup that Volcano's controller makes.
- kind: Job
  apiVersion: batch.volcano.sh/v1alpha1
  resource: jobs
  queue: /spec/queue
  priorityClassName: /spec/priorityClassName
  schedulerName: /spec/schedulerName
  minimum: [/spec/minAvailable]
  nameLabel: volcano.sh/job-name
  roleLabel: volcano.sh/task-spec
  unsupportedIf: {/spec/networkTopology/mode: hard}
  podSets:
    - {each: /spec/tasks, role: name, template: template, count: [replicas], minimum: minAvailable}

- &replicas
  kind: Deployment
  apiVersion: apps/v1
  resource: deployments
  gang: WithMinimum
  podSets: [{template: /spec/template, count: [/spec/replicas]}]
- <<: *replicas
  kind: ReplicaSet
  resource: replicasets
  # A Deployment keeps ten old ones.
  watch: false
- <<: *replicas
  kind: StatefulSet
  resource: statefulsets
  # Kueue admits a StatefulSet whole. In the default order, a pod is created only once the last one runs.
  gangIf: {/spec/podManagementPolicy: Parallel, /metadata/labels/kueue.x-k8s.io~1queue-name: "*"}
