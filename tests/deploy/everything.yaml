# Chart values that turn on every template.
coordinator:
  publicAddress: fed.example.org:443
  service:
    type: LoadBalancer
    port: 443
    nodePort: 30443
    annotations: {example.org/kind: tcp}
    loadBalancerSourceRanges: [192.0.2.0/24]
  gateway:
    parentRefs: [{name: edge, sectionName: neurofed}]
  persistence: {storageClass: fast}
  nodeSelector: {pool: small}
nodes:
  gpu:
    labels: [age, sdmt=SDMT_total]
    invitationSecret: gpu-invitation
    data: {volume: {persistentVolumeClaim: {claimName: bids}}, subPath: study}
    policy: {researchers: [ada], until: 2030-12-31, secure_aggregation: true, epsilon: 8, delta: 1.0e-6}
    runtimeClassName: nvidia
    runAsUser: 1234567890
    supplementalGroups: [1500000001]
    tolerations: [{key: nvidia.com/gpu, operator: Exists}]
    extraArgs: [--missing-values=-9999]
    env: [{name: https_proxy, value: "http://proxy.example.org:3128"}]
  cpu:
    labels: [age]
    invitationSecret: cpu-invitation
    data: {volume: {persistentVolumeClaim: {claimName: bids}}}
    gpus: 0
    persistence: {existingClaim: kept}
imagePullSecrets: [{name: registry}]
networkPolicy:
  coordinatorFrom: [{ipBlock: {cidr: 192.0.2.0/24}}]
serviceMonitor: {enabled: true, labels: {release: prometheus}}
prometheusRule: {enabled: true}
dashboards: {enabled: true}
