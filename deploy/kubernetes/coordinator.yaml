# An active coordinator and a standby. Both count as ready, or a rolling update would wait for the
# standby for ever. So no Service chooses between them: each has its own, and peers try both.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: moorage-coordinator
spec:
  replicas: 2
  serviceName: coordinators
  podManagementPolicy: Parallel
  minReadySeconds: 15
  selector:
    matchLabels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: coordinator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: coordinator}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Or each start would visit every payload, and open the cluster's keys to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: moorage
          args: [coordinator]
          env:
            # Below the volumes' roots, which belong to root.
            - {name: MOORAGE_DIR, value: /var/lib/moorage/state}
            - {name: MOORAGE_SHARED, value: /shared/moorage}
            - {name: MOORAGE_LISTEN, value: "tcp://0.0.0.0:7411"}
            - {name: MOORAGE_TRANSFER_PORT, value: "7412"}
            - name: MOORAGE_ADVERTISE
              value: tcp://coordinator-0.moorage.svc:7411,tcp://coordinator-1.moorage.svc:7411
            - name: MOORAGE_STORE
              valueFrom: {secretKeyRef: {name: moorage-store, key: url}}
          ports: [{name: moorage, containerPort: 7411}, {name: transfer, containerPort: 7412}]
          # Without a snapshot, it reads the whole log first.
          startupProbe:
            exec: {command: [moorage, health]}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 360
          livenessProbe:
            exec: {command: [moorage, health]}
            periodSeconds: 15
            timeoutSeconds: 10
            terminationGracePeriodSeconds: 5
          # One that cannot reach the store halts a rolling update before it takes the other down.
          readinessProbe:
            exec: {command: [moorage, health, --ready, --or-standby]}
            periodSeconds: 15
            timeoutSeconds: 10
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: own, mountPath: /var/lib/moorage}
            - {name: shared, mountPath: /shared}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: own, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shared, persistentVolumeClaim: {claimName: moorage-shared}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moorage-coordinator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: coordinator}
---
# Large payloads, checkpoints and the cluster's own keys. Back it up with the database.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: moorage-shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
---
# A StatefulSet needs one like this. Peers use the next two, whose addresses outlast the pods.
apiVersion: v1
kind: Service
metadata:
  name: coordinators
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: coordinator}
---
apiVersion: v1
kind: Service
metadata:
  name: coordinator-0
spec:
  selector: {statefulset.kubernetes.io/pod-name: moorage-coordinator-0}
  publishNotReadyAddresses: true
  ports: [{name: moorage, port: 7411}, {name: transfer, port: 7412}]
---
apiVersion: v1
kind: Service
metadata:
  name: coordinator-1
spec:
  selector: {statefulset.kubernetes.io/pod-name: moorage-coordinator-1}
  publishNotReadyAddresses: true
  ports: [{name: moorage, port: 7411}, {name: transfer, port: 7412}]
