{{- with .Values.showNamesTo }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name | quote }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: {{ $.Release.Name | quote }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
      ports:
        - {port: {{ $.Values.port }}}
    # Other ports, such as that for traces, stay open.
    - ports:
        - {port: 1, endPort: {{ sub $.Values.port 1 }}}
        - {port: {{ add1 $.Values.port }}, endPort: 65535}
{{- end }}
