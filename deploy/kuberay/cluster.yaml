# One latentd, beside Ray's head, over the GPUs of two other pods. It needs KubeRay 1.5 or later,
# an image built with EXTRAS=ray, and a claim named `models` that every node can read.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: latentd
spec:
  headGroupSpec:
    rayStartParams:
      node-manager-port: "6380"
      include-dashboard: "false"
      disable-usage-stats: "true"
    template:
      metadata:
        labels:
          latentd/front: "true"
      spec:
        terminationGracePeriodSeconds: 45
        automountServiceAccountToken: false
        enableServiceLinks: false
        # A driver and its raylet know each other by process id.
        shareProcessNamespace: true
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: &image registry.example.com/latentd:cuda-ray
            env:
              - &quiet {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - &guarded {name: RAY_AUTH_MODE, value: token}
              - &token
                name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: latentd-ray, key: token}}
            # KubeRay's own probes ask an agent that only ray[default] has.
            readinessProbe: &raylet
              tcpSocket: {port: 6380}
              initialDelaySeconds: 10
              failureThreshold: 12
            livenessProbe: *raylet
            # Ray must outlast latentd's drain.
            lifecycle: &outlast
              preStop:
                exec: {command: [sleep, "35"]}
            resources:
              requests: {cpu: "1", memory: 4Gi}
              limits: {memory: 4Gi}
            securityContext: &confined
              readOnlyRootFilesystem: true
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts:
              - &models {name: models, mountPath: /models, readOnly: true}
              - &cache {name: cache, mountPath: /cache}
              - &tmp {name: tmp, mountPath: /tmp}
              - &shm {name: shared-mem, mountPath: /dev/shm}
          - name: latentd
            image: *image
            ports:
              - {name: http, containerPort: 7860}
            env:
              - *quiet
              - *guarded
              - *token
              - {name: LATENTD_RAY_ADDRESS, value: auto}
              - {name: LATENTD_DEVICE, value: "a/cuda:0,b/cuda:0"}
              - {name: LATENTD_STATE_DIR, value: /jobs}
              - {name: LATENTD_DRAIN_SECONDS, value: "25"}
              - {name: LATENTD_LOG_FORMAT, value: json}
            startupProbe:
              httpGet: {path: /healthz, port: http}
              periodSeconds: 2
              failureThreshold: 60
            livenessProbe:
              httpGet: {path: /healthz, port: http}
              timeoutSeconds: 5
              failureThreshold: 6
            readinessProbe:
              httpGet: {path: /readyz, port: http}
              periodSeconds: 5
              timeoutSeconds: 5
            lifecycle:
              preStop:
                exec: {command: [sleep, "5"]}
            resources:
              requests: {cpu: "1", memory: 4Gi}
            securityContext: *confined
            # Ray's sockets are in /tmp.
            volumeMounts: [*models, *cache, *tmp, *shm, {name: jobs, mountPath: /jobs}]
        volumes:
          - &models-volume
            name: models
            persistentVolumeClaim: {claimName: models, readOnly: true}
          - &cache-volume {name: cache, emptyDir: {}}
          - &tmp-volume {name: tmp, emptyDir: {}}
          - &shm-volume {name: shared-mem, emptyDir: {medium: Memory}}
          - name: jobs
            persistentVolumeClaim: {claimName: latentd-ray-jobs}
  # A group for each node, so that a pod's replacement has the same name in LATENTD_DEVICE.
  workerGroupSpecs:
    - groupName: a
      labels: {latentd: a}
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: &start
        node-manager-port: "6380"
      template: &worker
        spec:
          terminationGracePeriodSeconds: 45
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: *user
          # KubeRay replaces the entry point, which is what puts the tokenizers in the cache.
          initContainers:
            - name: tokenizers
              image: *image
              args: [--version]
              securityContext: *confined
              volumeMounts: [*cache, *tmp]
          containers:
            - name: ray
              image: *image
              env: [*quiet, *guarded, *token]
              readinessProbe: *raylet
              livenessProbe: *raylet
              lifecycle: *outlast
              resources:
                requests: {cpu: "4", memory: 32Gi}
                limits: {memory: 32Gi, nvidia.com/gpu: 1}
              securityContext: *confined
              volumeMounts: [*models, *cache, *tmp, *shm]
          volumes: [*models-volume, *cache-volume, *tmp-volume, *shm-volume]
    - groupName: b
      labels: {latentd: b}
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: *start
      template: *worker
---
apiVersion: v1
kind: Service
metadata:
  name: latentd-ray
spec:
  selector:
    latentd/front: "true"
  ports:
    - {name: http, port: 7860, targetPort: http}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: latentd-ray-jobs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
