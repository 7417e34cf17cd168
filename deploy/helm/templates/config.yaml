{{- $name := include "broker.name" . }}
{{- if not .Values.policies }}
{{- fail "policies is empty. Use --set-file 'policies.policy\\.csv=policies/policy.csv'." }}
{{- end }}
{{- if not (regexMatch "(?im)\\.csv$" (keys .Values.policies | join "\n")) }}
{{- fail "policies has no file whose name ends in .csv, so the broker would have no rules." }}
{{- end }}
{{- $workers := .Values.sandboxWorkers }}
{{- range $namespace := list .Release.Namespace (ternary $workers.namespace "" $workers.enabled) | compact | uniq }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-config
  namespace: {{ quote $namespace }}
  labels: {{- include "broker.labels" $ | nindent 4 }}
data:
  broker.yaml: {{ toJson $.Values.config }}
  {{- range $path, $text := $.Values.configFiles }}
  {{ include "broker.key" $path | quote }}: {{ toJson $text }}
  {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-policies
  namespace: {{ quote $namespace }}
  labels: {{- include "broker.labels" $ | nindent 4 }}
data: {{ toJson $.Values.policies }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ quote $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "broker.labels" $ | nindent 4 }}
data:
  {{- range $key, $value := $.Values.secrets }}
  {{- if not (kindIs "string" $value) }}{{ fail (printf "secrets.%s must be a string. Put quotes round it." $key) }}{{ end }}
  {{ quote $key }}: {{ b64enc $value | quote }}
  {{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "broker.labels" $ | nindent 4 }}
  annotations: {{ toJson $.Values.serviceAccountAnnotations }}
automountServiceAccountToken: false
{{- end }}
