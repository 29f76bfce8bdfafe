apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived, ResponseStarted, Panic]
rules:
  - level: Metadata
    userGroups: ["system:nodes"]
    resources:
      - {group: "", resources: [nodes, nodes/status, events]}
      - {group: events.k8s.io, resources: [events]}
      - {group: resource.k8s.io, resources: [resourceslices]}
