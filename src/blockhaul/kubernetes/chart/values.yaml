# docs/chart.md explains these.

image:
  repository: localhost/blockhaul # where you pushed what the Containerfile builds
  tag: "" # by default the chart's appVersion
  digest: "" # sha256:…, in place of the tag
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

metrics:
  podMonitor: false # for the Prometheus operator; the pods carry prometheus.io annotations anyway

operator:
  enabled: true # once in a cluster
  replicas: 2 # one leads
  clusterName: ""
  hooks: true # false withholds the right to exec in pods
  spokeSecret: "" # a Secret with spoke.toml, to enrol with a hub
  movers:
    perNode: 2
    max: 32
    cpus: 2
    memory: 1G
    startTimeout: 15m
    nodeSelector: {}
    tolerations: [] # the keys of taints
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 256Mi}
  extraArgs: []
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

gateway:
  enabled: false
  replicas: 2
  store: "" # s3://bucket/prefix, or else:
  claim: "" # a PVC, which several replicas need as ReadWriteMany
  storeSecret: "" # a Secret with the AWS_ variables for the store
  tenantsSecret: "" # a Secret with tenants.toml
  tlsSecret: "" # a Secret of type kubernetes.io/tls, or else:
  insecure: false # plain HTTP
  bucket: backups
  processes: 1
  memory: 256M # of buffers, for each process; give the pod twice their sum
  service: {type: ClusterIP, port: 9000, annotations: {}}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 512Mi}
  extraArgs: []
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
