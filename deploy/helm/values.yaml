image:
  repository: ""          # where you have pushed the image that the Dockerfile builds
  tag: ""                 # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []         # such as [{name: registry}]

# The text of broker.yaml. Leave `data_dir` and `policies` at their defaults.
# With `database` and `cluster` in it, the chart runs a cluster. Otherwise it runs one server on a volume.
config: ""
configFiles: {}           # more texts, by their path beside broker.yaml, such as playbooks/triage.md
policies: {}              # texts by file name, such as policy.csv

# Variables for ${NAME} in the config.
secrets: {}               # the chart makes a Secret of these
existingSecrets: []       # names of Secrets of your own
env: []

volumes: []               # such as certificates, for servers and workers alike
volumeMounts: []
serviceAccountAnnotations: {}

service: {type: ClusterIP, port: 80}

# Not used in a cluster that has `cluster.storage`. One without it needs ReadWriteMany.
persistence:
  size: 20Gi
  accessMode: ReadWriteOnce
  storageClass: ""
  existingClaim: ""

servers:
  replicas: 2             # in a cluster
  port: 8080
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The shell, command checks and CLI agents need these. They take all tasks, and the servers then only serve the API.
sandboxWorkers:
  enabled: false
  namespace: ""           # one of their own lets the servers' namespace enforce `restricted`
  seccompProfile: {type: Unconfined}    # better: deploy/seccomp.json on the nodes, as a Localhost profile
  replicas: 2
  port: 8080
  resources:
    requests: {cpu: "1", memory: 4Gi}
    limits: {memory: 8Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
