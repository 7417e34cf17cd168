{{- if .Values.sandboxWorkers.enabled -}}
{{ include "broker.deployment" (dict "root" . "component" "worker" "pool" .Values.sandboxWorkers "args" (list "worker")) }}
{{- end }}
