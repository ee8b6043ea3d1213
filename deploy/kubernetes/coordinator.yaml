# For workers. It resolves before the model is ready, since that takes workers.
apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: coordinator }
  ports:
    - { name: grpc, port: 7470 }
    - { name: control, port: 7471 }
---
# For clients.
apiVersion: v1
kind: Service
metadata:
  name: api
spec:
  selector: { app: coordinator }
  ports:
    - { name: grpc, port: 7470 }
    - { name: https, port: 8080 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coordinator
spec:
  serviceName: coordinator
  replicas: 1
  podManagementPolicy: Parallel # or a pod that has no workers yet could not be updated
  selector:
    matchLabels: { app: coordinator }
  template:
    metadata:
      labels: { app: coordinator }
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
        - name: coordinator
          image: layerline-cpu
          args:
            - coordinator
            - --config=/etc/layerline/fleet.yaml
            - --listen=0.0.0.0:7470
            - --control-port=7471
            - --http=0.0.0.0:8080
            - --allow-host=api # the service's names, for the HTTPS certificate
            - --allow-host=api.layerline
            - --allow-host=api.layerline.svc
            - --allow-host=api.layerline.svc.cluster.local
            - --hide-secrets
          env:
            - { name: LAYERLINE_LOG_FORMAT, value: json }
          ports:
            - { name: grpc, containerPort: 7470 }
            - { name: control, containerPort: 7471 }
            - { name: https, containerPort: 8080 }
          startupProbe: # the first start downloads the model
            tcpSocket: { port: https }
            periodSeconds: 5
            failureThreshold: 720
          livenessProbe:
            tcpSocket: { port: https }
          readinessProbe:
            httpGet: { path: /health, port: https, scheme: HTTPS }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: fleet, mountPath: /etc/layerline, readOnly: true }
            - { name: cache, mountPath: /var/cache/layerline }
            - { name: state, mountPath: /var/lib/layerline }
      volumes:
        - name: fleet
          configMap: { name: fleet }
  volumeClaimTemplates:
    - metadata: { name: cache }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 50Gi }
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 1Gi }
