# docs/chart.md explains these.

image:
  repository: localhost/blockhaul # where you pushed what the Containerfile builds, without a tag
  tag: "" # by default the chart's appVersion; quote one that is a number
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
  spokeSecret: "" # a Secret with spoke.toml and its files, to enrol with a hub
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

hub:
  enabled: false
  replicas: 1 # more need `database`
  database: "" # postgresql://USER@HOST/DATABASE; without it, SQLite on a PVC
  databaseSecret: "" # a Secret with `password`
  storage: {size: 10Gi, className: ""} # of that PVC
  adminSecret: "" # a Secret with `token`, the first admin's
  webhookSecret: "" # a Secret with `url`
  tlsSecret: "" # a Secret of type kubernetes.io/tls, or else:
  insecure: false # plain HTTP, behind something that ends TLS
  service: {type: ClusterIP, port: 8420, annotations: {}}
  resources:
    requests: {cpu: 200m, memory: 200Mi}
    limits: {memory: 512Mi}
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
  processes: 1 # give the pod 640Mi for each, or 1Gi in front of S3
  service: {type: ClusterIP, port: 9000, annotations: {}}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 1Gi}
  extraArgs: []
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
