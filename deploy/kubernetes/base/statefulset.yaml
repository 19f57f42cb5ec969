apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: embedshard
spec:
  serviceName: embedshard
  replicas: 3  # one for each of EMBEDSHARD_PEERS; the volumes keep this number
  podManagementPolicy: Parallel  # a new cluster's pods wait for each other
  selector:
    matchLabels:
      app.kubernetes.io/name: embedshard
  template:
    metadata:
      labels:
        app.kubernetes.io/name: embedshard
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service with an address would set EMBEDSHARD_PORT
      securityContext:
        runAsNonRoot: true
        fsGroup: 65534
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: embedshard:0.1.0
          args: [serve]
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: EMBEDSHARD_RANK
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: EMBEDSHARD_PEERS
              value: >-
                embedshard-0.embedshard.$(NAMESPACE).svc:7400,
                embedshard-1.embedshard.$(NAMESPACE).svc:7400,
                embedshard-2.embedshard.$(NAMESPACE).svc:7400
            - {name: EMBEDSHARD_DEVICES, value: cpu}
            - {name: EMBEDSHARD_PLAINTEXT, value: "true"}
            - {name: EMBEDSHARD_TOKEN_FILE, value: /etc/embedshard/token}
            - {name: EMBEDSHARD_READ_TOKEN_FILE, value: /etc/embedshard/read-token}
            - {name: EMBEDSHARD_CHECKPOINT_DIR, value: /mnt/shared/checkpoints}
            - {name: EMBEDSHARD_METRICS_PORT, value: "9400"}
            - {name: EMBEDSHARD_LOG_FORMAT, value: json}
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: metrics, containerPort: 9400}
          resources:  # a shard's budget follows the memory limit
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
          # Neither recovery nor waiting for the other pods counts against being live.
          startupProbe:
            exec:
              command: [embedshard, health, --live]
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 360  # half an hour, for a first start that compiles on a throttled CPU
          livenessProbe:
            exec:
              command: [embedshard, health, --live]
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            exec:
              command: [embedshard, health]
            periodSeconds: 10
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            # The data folder and the compilers' caches are folders in it, which the server makes and so owns.
            - {name: state, mountPath: /var/lib/embedshard}
            - {name: checkpoints, mountPath: /mnt/shared}
            - {name: tokens, mountPath: /etc/embedshard, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: embedshard-checkpoints}
        - name: tokens
          secret: {secretName: embedshard, defaultMode: 288}  # 0440: for fsGroup, and not for all
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 64Gi}  # about 6 times the shard's tables
