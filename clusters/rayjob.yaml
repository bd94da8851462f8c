# A search on Kubernetes, with KubeRay 1.6 or later. Apply volume.yaml once. Build and push the image
# of clusters/Dockerfile, name it below, and then:
#
#   kubectl apply -f clusters/rayjob.yaml
#   kubectl logs --follow job/ray-ood
#
# The cluster goes when the job ends. To continue a run, `kubectl delete -f` this file and apply it
# again. It has never been run on Kubernetes: see docs/clusters.md.

# torch's ports ask for no token. Other pods reach only the dashboard, which does ask for one.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray-ood
spec:
  podSelector: {matchLabels: {app: ray-ood}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: ray-ood}}}]
    - ports: [{port: 8265}]
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ray-ood
spec:
  entrypoint: python /home/ray/ray-ood/tune_waterbirds.py
  shutdownAfterJobFinishes: true
  # Two days. After that the cluster goes, whatever it is doing or waiting for.
  activeDeadlineSeconds: 172800
  # A retry gets a new cluster, and continues the run.
  backoffLimit: 1
  rayClusterSpec:
    rayVersion: "2.61.0"
    # With this, the head may read the limits below, and ray-ood plans by them.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    # The services stay inside Kubernetes: reach the dashboard with `kubectl port-forward`.
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        metadata: &metadata {labels: {app: ray-ood}}
        spec:
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 100
            seccompProfile: {type: RuntimeDefault}
          volumes: &volumes
            - {name: shared, persistentVolumeClaim: {claimName: ray-ood}}
          containers:
            - name: ray
              image: &image YOUR_REGISTRY/ray-ood:0.1.0
              securityContext: *unprivileged
              env: &env
                - {name: RAY_OOD_CACHE, value: /shared/cache}
                - {name: RAY_OOD_RUNS, value: /shared/runs}
                - {name: HF_HOME, value: /shared/huggingface}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
              # KubeRay tells Ray each pod's limits, memory included.
              resources: {limits: {cpu: "4", memory: 16Gi}}
    workerGroupSpecs:
      # For heads on frozen features, which need no GPU.
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 1
        rayStartParams: {}
        template:
          metadata: *metadata
          spec:
            securityContext: *user
            volumes: *volumes
            automountServiceAccountToken: false
            containers:
              - name: ray
                image: *image
                securityContext: *unprivileged
                env: *env
                volumeMounts: *mounts
                resources: {limits: {cpu: "8", memory: 16Gi}}
      # A pod holds both workers of a trial, so that they do not talk over the network.
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        # Work that needs no GPU stays off the nodes with this label.
        labels: {ray-ood/node-type: gpu}
        rayStartParams: {}
        template:
          metadata: *metadata
          spec:
            securityContext: *user
            volumes: *volumes
            automountServiceAccountToken: false
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: *image
                securityContext: *unprivileged
                env: *env
                volumeMounts: *mounts
                resources: {limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "2"}}
