# One node of a pool, with a worker for each GPU. Name this file as `pod` in the pool's settings.
# Do not apply it: kustomization.yaml leaves it out, and kubectl refuses a pod without a name.
#
# The coordinator adds the name, the namespace, a label, MOORAGE_NODE, the limit of GPUs and
# `restartPolicy: Never`. It needs kubectl, and an account that may create, list and delete pods in
# that namespace. The image and coordinator.yaml give it neither.
apiVersion: v1
kind: Pod
metadata:
  labels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: pool-worker}
spec:
  # Choose the machines that have the pool's card, as in:
  # nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # The machine's host name lets a gang's ranks and a service's clients find each other.
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  automountServiceAccountToken: false
  enableServiceLinks: false
  # For an eviction, as in worker.yaml. The pool itself deletes a pod only once it is empty.
  terminationGracePeriodSeconds: 160
  securityContext:
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: worker
      # Name your registry here too: kustomization.yaml does not reach this file.
      image: moorage:0.3.0-cuda12
      args: [worker]
      env:
        # Not an emptyDir: anyone can write to those, so the worker would not trust it.
        - {name: MOORAGE_DIR, value: /var/lib/moorage-worker}
        - {name: MOORAGE_KEY, value: /keys/worker/key}
        - {name: MOORAGE_RUN_AS, value: moorage-job}
      startupProbe:
        exec: {command: [moorage, health]}
        periodSeconds: 5
        timeoutSeconds: 10
        failureThreshold: 120
      # A pod that fails this ends, and the pool orders another if work waits.
      livenessProbe:
        exec: {command: [moorage, health]}
        periodSeconds: 30
        timeoutSeconds: 25
      resources:
        # At least the pool's `cpus` and `host_memory`, if it declares those.
        requests: {cpu: "2", memory: 8Gi}
      # Root, so that jobs can be a user who cannot read the key. SYS_PTRACE finds their strays.
      securityContext:
        runAsUser: 0
        runAsGroup: 0
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
          add: [CHOWN, DAC_OVERRIDE, FOWNER, KILL, SETGID, SETUID, SYS_PTRACE]
      volumeMounts:
        - {name: key, mountPath: /keys/worker, readOnly: true}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    # Only root can read it.
    - {name: key, secret: {secretName: moorage-worker-key, defaultMode: 0400}}
    - {name: shm, emptyDir: {medium: Memory}}
