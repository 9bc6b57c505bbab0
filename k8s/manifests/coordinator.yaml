---
# Source: neurofed/templates/coordinator.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: neurofed-coordinator
  labels:
    app.kubernetes.io/name: neurofed
    app.kubernetes.io/instance: "neurofed"
    app.kubernetes.io/component: coordinator
    neurofed/party: coordinator
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: neurofed
      app.kubernetes.io/instance: "neurofed"
      app.kubernetes.io/component: coordinator
      neurofed/party: coordinator
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
      - port: 7443
    - from:
      - namespaceSelector:
          matchLabels:
            kubernetes.io/metadata.name: monitoring
      ports:
      - port: 9464
  egress:
    []

---
# Source: neurofed/templates/coordinator.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: neurofed-coordinator
  labels:
    app.kubernetes.io/name: neurofed
    app.kubernetes.io/instance: "neurofed"
    app.kubernetes.io/component: coordinator
    neurofed/party: coordinator
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: "20Gi"
---
# Source: neurofed/templates/coordinator.yaml
apiVersion: v1
kind: Service
metadata:
  name: neurofed-coordinator
  labels:
    app.kubernetes.io/name: neurofed
    app.kubernetes.io/instance: "neurofed"
    app.kubernetes.io/component: coordinator
    neurofed/party: coordinator
    app.kubernetes.io/version: "0.1.0"
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: neurofed
    app.kubernetes.io/instance: "neurofed"
    app.kubernetes.io/component: coordinator
    neurofed/party: coordinator
  ports:
    - name: tcp-federation  # the prefix keeps a service mesh from reading it as HTTP
      port: 7443
      targetPort: federation
---
# Source: neurofed/templates/coordinator.yaml
apiVersion: v1
kind: Service
metadata:
  name: neurofed-coordinator-metrics
  labels:
    app.kubernetes.io/name: neurofed
    app.kubernetes.io/instance: "neurofed"
    app.kubernetes.io/component: coordinator
    neurofed/party: coordinator
    app.kubernetes.io/version: "0.1.0"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: neurofed
    app.kubernetes.io/instance: "neurofed"
    app.kubernetes.io/component: coordinator
    neurofed/party: coordinator
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
---
# Source: neurofed/templates/coordinator.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: neurofed-coordinator
  labels:
    app.kubernetes.io/name: neurofed
    app.kubernetes.io/instance: "neurofed"
    app.kubernetes.io/component: coordinator
    neurofed/party: coordinator
    app.kubernetes.io/version: "0.1.0"
spec:
  # One process owns a state folder, so the old pod must go before the new one starts.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: neurofed
      app.kubernetes.io/instance: "neurofed"
      app.kubernetes.io/component: coordinator
      neurofed/party: coordinator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: neurofed
        app.kubernetes.io/instance: "neurofed"
        app.kubernetes.io/component: coordinator
        neurofed/party: coordinator
        app.kubernetes.io/version: "0.1.0"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: coordinator
          image: "neurofed-coordinator:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
          env:
            - name: NEUROFED_PUBLIC_ADDRESS
              value: "neurofed-coordinator.neurofed.svc:7443"
            - name: NEUROFED_LOG_FORMAT
              value: json
            # For the line that `neurofed invite` shows.
            - name: NEUROFED_IMAGE
              value: "neurofed-node:0.1.0"
          ports:
            - {name: federation, containerPort: 7443}
            - {name: metrics, containerPort: 9464}
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 500m
              memory: 512Mi
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: state
          persistentVolumeClaim:
            claimName: "neurofed-coordinator"
        - name: tmp
          emptyDir: {}
