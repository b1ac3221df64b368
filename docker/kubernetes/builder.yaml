# Runs the schedule and the rebuilds. To train and build on a GPU, take the gpu image and request one.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: adframe-builder
spec:
  # A second would wait for the lease, as the new one does during an update.
  replicas: 1
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: adframe
      app.kubernetes.io/component: builder
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      # A service named adframe would otherwise set ADFRAME_PORT to its own address.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      volumes:
        - { name: workspace, emptyDir: {} }
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
      containers:
        - name: adframe
          image: adframe:cpu
          args: [builder, /workspace]
          envFrom:
            - configMapRef: { name: adframe }
            - secretRef: { name: adframe }
          ports:
            - { name: http, containerPort: 8000 }
          volumeMounts:
            - { name: workspace, mountPath: /workspace }
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: "8", memory: 64Gi, ephemeral-storage: 100Gi }
            limits: { memory: 64Gi }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
