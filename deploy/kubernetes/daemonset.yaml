apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tailcause
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tailcause}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tailcause}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9477"}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      runtimeClassName: nvidia # remove this where it is the default runtime
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: tailcause/interference, operator: Exists}
      containers:
        - name: tailcause
          image: tailcause:latest # build it from deploy/Dockerfile, and push it to your registry
          args: [watch, --json, --listen, "0.0.0.0:9477", --output, /var/lib/tailcause]
          env:
            - name: TAILCAUSE_HOST
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: metrics, containerPort: 9477}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 20
            periodSeconds: 20
          resources:
            requests: {cpu: 50m, memory: 200Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            appArmorProfile: {type: Unconfined} # the default one forbids reading other pods' /proc
            capabilities:
              drop: [ALL]
              # Add SYS_ADMIN for the CUDA and NCCL probes, if `tailcause doctor` asks for it.
              add: [BPF, PERFMON, SYS_PTRACE, DAC_OVERRIDE]
          volumeMounts:
            - {name: cgroups, mountPath: /host/cgroup, readOnly: true}
            - {name: pod-names, mountPath: /var/log/pods, readOnly: true}
            - {name: recordings, mountPath: /var/lib/tailcause}
      volumes:
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        - {name: pod-names, hostPath: {path: /var/log/pods}}
        - {name: recordings, hostPath: {path: /var/lib/tailcause, type: DirectoryOrCreate}}
