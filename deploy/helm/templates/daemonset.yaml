apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ .Release.Name | quote }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ .Release.Name | quote }}}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "{{ .Values.port }}"}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service's variables could be taken for the agent's options
      {{- range $key := list "runtimeClassName" "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: tailcause
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - watch
            - --json
            - --listen={{ .Values.address }}:{{ .Values.port }}
            {{- if not .Values.showNamesTo }}
            - --anonymous-metrics
            {{- end }}
            {{- if .Values.recordings.hostPath }}
            - --output=/var/lib/tailcause
            - --max-disk-mb={{ int .Values.recordings.maxDiskMb }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: TAILCAUSE_HOST
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 24
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            appArmorProfile: {type: Unconfined} # the default one forbids reading other pods' /proc
            capabilities:
              drop: [ALL]
              add:
                - BPF
                - PERFMON
                - SYS_PTRACE
                - DAC_OVERRIDE
                {{- if .Values.gpuProbes }}
                - SYS_ADMIN # only for the CUDA and NCCL probes
                {{- end }}
          volumeMounts:
            - {name: cgroups, mountPath: /host/cgroup, readOnly: true}
            - {name: pod-names, mountPath: /var/log/pods, readOnly: true}
            {{- if .Values.recordings.hostPath }}
            - {name: recordings, mountPath: /var/lib/tailcause}
            {{- end }}
      volumes:
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        - {name: pod-names, hostPath: {path: /var/log/pods}}
        {{- with .Values.recordings.hostPath }}
        - {name: recordings, hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}}
        {{- end }}
