---
# Source: neurofed/templates/nodes.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: neurofed-node-site
  labels:
    app.kubernetes.io/name: neurofed
    app.kubernetes.io/instance: "neurofed"
    app.kubernetes.io/component: node
    neurofed/party: node-site
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: neurofed
      app.kubernetes.io/instance: "neurofed"
      app.kubernetes.io/component: node
      neurofed/party: node-site
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
      - namespaceSelector:
          matchLabels:
            kubernetes.io/metadata.name: monitoring
      ports:
      - port: 9464
  egress:
    - ports:
      - port: 53
        protocol: UDP
      - port: 53
        protocol: TCP
    - ports:
      - port: 7443
      - port: 443

---
# Source: neurofed/templates/nodes.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: neurofed-node-site
  labels:
    app.kubernetes.io/name: neurofed
    app.kubernetes.io/instance: "neurofed"
    app.kubernetes.io/component: node
    neurofed/party: node-site
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: "50Gi"
---
# Source: neurofed/templates/nodes.yaml
apiVersion: v1
kind: Service
metadata:
  name: neurofed-node-site-metrics
  labels:
    app.kubernetes.io/name: neurofed
    app.kubernetes.io/instance: "neurofed"
    app.kubernetes.io/component: node
    neurofed/party: node-site
    app.kubernetes.io/version: "0.1.0"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: neurofed
    app.kubernetes.io/instance: "neurofed"
    app.kubernetes.io/component: node
    neurofed/party: node-site
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
---
# Source: neurofed/templates/nodes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: neurofed-node-site
  labels:
    app.kubernetes.io/name: neurofed
    app.kubernetes.io/instance: "neurofed"
    app.kubernetes.io/component: node
    neurofed/party: node-site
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
      app.kubernetes.io/component: node
      neurofed/party: node-site
  template:
    metadata:
      labels:
        app.kubernetes.io/name: neurofed
        app.kubernetes.io/instance: "neurofed"
        app.kubernetes.io/component: node
        neurofed/party: node-site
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
        - name: node
          image: "neurofed-node:0.1.0"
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
          args:
            - "--labels=age"
            - --min-subjects=5
            - --invite=/run/secrets/neurofed/invitation
            - --metrics=0.0.0.0:9464
            - --log-format=json
          env:
            # torch would count the host's cores, not the pod's.
            - name: NEUROFED_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          ports:
            - {name: metrics, containerPort: 9464}
          resources:
            limits:
              memory: 16Gi
              nvidia.com/gpu: 1
            requests:
              cpu: "4"
              memory: 8Gi
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            - {name: invitation, mountPath: /run/secrets/neurofed, readOnly: true}
            - name: data
              mountPath: /data
              readOnly: true
      volumes:
        - name: state
          persistentVolumeClaim:
            claimName: "neurofed-node-site"
        - name: tmp
          emptyDir: {}
        - name: invitation
          secret:
            secretName: "neurofed-invitation"
        - name: data
          persistentVolumeClaim:
            claimName: bids
            readOnly: true
