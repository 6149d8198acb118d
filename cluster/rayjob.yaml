# kubectl apply --filename cluster/rayjob.yaml
# Needs KubeRay 1.6 or later, the image of cluster/Dockerfile where the cluster can pull it, and a
# storage class that offers ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kendo-tune-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: kendo-tune
spec:
  entrypoint: python /app/examples/accuracy_vs_latency.py --gpus 1 --storage /runs
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token # KubeRay creates the secret and injects it into every pod
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0" # reserves the head for the driver and its searcher
      template:
        metadata: &metadata
          labels:
            app: kendo-tune
        spec:
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
          volumes: &volumes
            - name: runs
              persistentVolumeClaim:
                claimName: kendo-tune-runs
          containers:
            - name: head
              image: &image kendo-tune:0.3.0
              env: &env
                - name: RAY_USAGE_STATS_ENABLED
                  value: "0"
              volumeMounts: &mounts
                - name: runs
                  mountPath: /runs
              resources:
                limits:
                  cpu: "4"
                  memory: 16Gi
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata: *metadata
          spec:
            securityContext: *user
            volumes: *volumes
            containers:
              - name: worker
                image: *image
                env: *env
                volumeMounts: *mounts
                resources:
                  limits:
                    cpu: "8"
                    memory: 32Gi
                    nvidia.com/gpu: "1"
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kendo-tune
spec:
  podSelector:
    matchLabels:
      app: kendo-tune
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: kendo-tune
    # The operator and the job's submitter reach the job server, which requires the token.
    - from:
        - namespaceSelector: {}
      ports:
        - port: 8265
