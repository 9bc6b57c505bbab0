coordinator:
  enabled: true
  image:
    repository: neurofed-coordinator
    tag: ""  # the chart's appVersion if empty
    pullPolicy: IfNotPresent
  # HOST:PORT as sites dial it. It goes into every invitation. If empty, only nodes in this cluster can join.
  publicAddress: ""
  service:
    type: ClusterIP  # or LoadBalancer, or NodePort. Whatever is in front must pass TCP through, and not end TLS.
    port: 7443
    nodePort: 0  # chosen by Kubernetes if 0
    annotations: {}
    loadBalancerSourceRanges: []
  gateway:
    # A TCPRoute is made if this is not empty, as in [{name: edge, namespace: gateways, sectionName: neurofed}].
    parentRefs: []
  # The CA and all runs. Use block storage, not NFS. The claim outlives `helm uninstall`.
  persistence:
    size: 20Gi
    storageClass: ""
    existingClaim: ""
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# One entry for each node, laid over nodeDefaults:
#   ghent: {labels: [age], invitationSecret: ghent-invitation, data: {volume: {persistentVolumeClaim: {claimName: bids}}}}
nodes: {}

nodeDefaults:
  image:
    repository: neurofed-node
    tag: ""
    pullPolicy: IfNotPresent
  labels: []  # the columns that researchers may use
  invitationSecret: ""  # a Secret with the key `invitation`
  data:
    volume: {}  # any volume source. It is mounted read-only.
    subPath: ""
  minSubjects: 5
  policy: {}  # as in docs/stewardship.md, such as {researchers: [ada], secure_aggregation: true}
  extraArgs: []  # such as --missing-values=-9999
  env: []  # such as https_proxy
  gpus: 1  # 0 trains on the CPU
  runtimeClassName: ""
  # Someone who can read the data.
  runAsUser: 10001
  runAsGroup: 10001
  supplementalGroups: []
  # The site's key, its split, and its resampled scans. The claim outlives `helm uninstall`.
  persistence:
    size: 50Gi
    storageClass: ""
    existingClaim: ""
  resources:
    requests: {cpu: "4", memory: 8Gi}
    limits: {memory: 16Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

imagePullSecrets: []
logFormat: json

networkPolicy:
  enabled: true
  # Who may reach the coordinator's port. Anyone, if empty: each caller still needs a certificate.
  coordinatorFrom: []
  # Who may scrape metrics.
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Where nodes may connect, besides DNS. Narrow it with `to`, and add a proxy's port if there is one.
  nodeEgress:
    - ports: [{port: 7443}, {port: 443}]

# For the Prometheus Operator, and for Grafana's dashboard sidecar.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
