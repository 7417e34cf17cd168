{{- $name := include "broker.name" . }}
{{- $settings := include "broker.settings" . | fromJson }}
{{- $args := ternary (list "serve" "--no-work") (list "serve") .Values.sandboxWorkers.enabled -}}
{{ include "broker.deployment" (dict "root" . "component" "server" "pool" .Values.servers "args" $args) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ quote $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "broker.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "broker.labels" . | nindent 4 }}
    app.kubernetes.io/component: server
  ports: [{name: http, port: {{ .Values.service.port }}, targetPort: http}]
{{- if $settings.cluster }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ quote $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "broker.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "broker.labels" . | nindent 6 }}
      app.kubernetes.io/component: server
{{- end }}
{{- if not (or ($settings.cluster).storage .Values.persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ quote $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "broker.labels" . | nindent 4 }}
  # It holds the ledger, which must outlast `helm uninstall`.
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ .Values.persistence.accessMode }}]
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: {requests: {storage: {{ .Values.persistence.size }}}}
{{- end }}
