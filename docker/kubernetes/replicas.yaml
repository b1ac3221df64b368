apiVersion: apps/v1
kind: Deployment
metadata:
  name: adframe
spec:
  replicas: 3
  strategy:
    type: RollingUpdate
    # This needs one free GPU. With none to spare, exchange the two numbers.
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: adframe
      app.kubernetes.io/component: replica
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
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: *labels }
      containers:
        - name: adframe
          image: adframe:gpu
          args: [serve, /workspace]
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
            requests: { cpu: "4", memory: 32Gi, ephemeral-storage: 50Gi, nvidia.com/gpu: 1 }
            limits: { memory: 32Gi, nvidia.com/gpu: 1 }
          # The port opens once the generation is fetched, loaded and warm.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 5
            failureThreshold: 180
          # An outage of the database or the store never fails this one, since a restart could not help.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          # Serve on until every node has stopped sending requests here.
          lifecycle:
            preStop:
              exec: { command: [sleep, "10"] }
---
apiVersion: v1
kind: Service
metadata:
  name: adframe
spec:
  selector:
    app.kubernetes.io/name: adframe
    app.kubernetes.io/component: replica
  ports:
    - { name: http, port: 80, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: adframe
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: adframe
      app.kubernetes.io/component: replica
