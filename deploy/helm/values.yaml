# Build it from deploy/Dockerfile, and push it to your registry.
image: tailcause:latest
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The CUDA and NCCL probes need SYS_ADMIN. Without them, a job's steps must come from its own spans
# or from a server's traces or metrics, and waits for the GPU are not seen.
gpuProbes: true

# More options of `tailcause watch`, such as [--slo-ms, "50"].
extraArgs: []
# Such as TAILCAUSE_WEBHOOK, from a Secret.
extraEnv: []

# For /metrics and /healthz.
address: 0.0.0.0 # "[::]" where pods have only IPv6 addresses
port: 9477
# Any pod can read /metrics, so it names no job and no route. With namespaces here, such as
# [monitoring], it names them, and a NetworkPolicy admits only those. Your network plugin must
# enforce such policies.
showNamesTo: []
# A PodMonitor for the Prometheus Operator. It puts the node's name in `node`.
podMonitor:
  enabled: false
  labels: {}

recordings:
  # A folder on each node. Empty: keep no recordings.
  hostPath: /var/lib/tailcause
  maxDiskMb: 1000

# The probes' maps count as the pod's memory.
resources:
  requests: {cpu: 50m, memory: 200Mi}
  limits: {cpu: "1", memory: 512Mi}

# Empty where NVIDIA's runtime is the default.
runtimeClassName: nvidia
priorityClassName: ""
nodeSelector:
  nvidia.com/gpu.present: "true"
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  - {key: tailcause/interference, operator: Exists}
