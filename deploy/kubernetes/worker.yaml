# A StatefulSet, so that a worker keeps its name and its weights when its pod is replaced.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: worker
spec:
  serviceName: worker
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: worker }
  template:
    metadata:
      labels: { app: worker }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 70 # open answers get 60 s to finish
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: layerline-cpu
          args:
            - worker
            - --coordinator=coordinator:7470
            - --token-file=/run/layerline/token
            - --backend=cpu
            - --listen=0.0.0.0:7472
            - --health=0.0.0.0:7473
            - --cache-size=45GiB
          env:
            - { name: LAYERLINE_LOG_FORMAT, value: json }
          ports:
            - { name: hidden-states, containerPort: 7472 }
            - { name: health, containerPort: 7473 }
          livenessProbe:
            tcpSocket: { port: health }
            initialDelaySeconds: 15
          readinessProbe:
            grpc: { port: 7473 }
          resources: # a worker sizes itself by these
            limits: { cpu: "4", memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: join, mountPath: /run/layerline, readOnly: true }
            - { name: data, mountPath: /var/cache/layerline, subPath: cache }
            - { name: data, mountPath: /var/lib/layerline, subPath: state }
      volumes:
        - name: join
          secret: { secretName: join }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 50Gi }
