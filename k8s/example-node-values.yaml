# A hospital's own cluster: one node, and no coordinator.
coordinator:
  enabled: false
nodes:
  site:
    labels: [age]
    invitationSecret: neurofed-invitation
    data:
      volume:
        persistentVolumeClaim: {claimName: bids}
