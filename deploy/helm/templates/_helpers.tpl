{{- define "broker.name" -}}
{{ .Release.Name | trunc 50 | trimSuffix "-" }}
{{- end }}

{{- define "broker.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The settings of broker.yaml that decide what is run, as JSON. */}}
{{- define "broker.settings" -}}
{{- if not (and (kindIs "string" .Values.config) .Values.config) }}
{{- fail "config must be the text of broker.yaml. Use --set-file config=config/broker.yaml." }}
{{- end }}
{{- $config := fromYaml .Values.config }}
{{- with $config.Error }}{{ fail (print "config is not valid YAML: " .) }}{{ end }}
{{- range $key, $folder := dict "data_dir" "data" "policies" "policies" }}
{{- $given := get $config $key | default (print "../" $folder) | toString | clean }}
{{- if not (has $given (list (print "../" $folder) (print "/srv/broker/" $folder))) }}
{{- fail (printf "The chart mounts %s at ../%s. Take %s out of the config." $key $folder $key) }}
{{- end }}
{{- end }}
{{- if and $config.cluster (not $config.database) }}
{{- fail "A cluster's nodes share their state through PostgreSQL. Set `database` in the config." }}
{{- end }}
{{- if kindIs "string" $config.drain_s }}
{{- fail "The chart sets the pods' grace period from drain_s. Write it as a number in the config." }}
{{- end }}
{{- if and .Values.sandboxWorkers.enabled (not ($config.cluster).storage) }}
{{- fail "sandboxWorkers need `database`, `cluster.temporal` and `cluster.storage` in the config." }}
{{- end }}
{{- if and $config.cluster (not $config.cluster.storage) (ne .Values.persistence.accessMode "ReadWriteMany") }}
{{- fail "A cluster's nodes share their files. Set cluster.storage in the config, or persistence.accessMode to ReadWriteMany." }}
{{- end }}
{{- pick $config "database" "cluster" "drain_s" | toJson }}
{{- end }}

{{/* A ConfigMap's keys cannot hold a slash. */}}
{{- define "broker.key" -}}
{{ replace "/" "__" . }}
{{- end }}

{{/* Takes `root`, the `component`, its `pool` of values and the broker's `args`. */}}
{{- define "broker.deployment" -}}
{{- $values := .root.Values }}
{{- $name := include "broker.name" .root }}
{{- $settings := include "broker.settings" .root | fromJson }}
{{- $isWorker := eq .component "worker" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ .component }}
  namespace: {{ .pool.namespace | default .root.Release.Namespace | quote }}
  labels: {{- include "broker.labels" .root | nindent 4 }}
spec:
  {{- if $settings.cluster }}
  replicas: {{ .pool.replicas }}
  {{- else }}
  # Outside a cluster, a second server is refused while the first has the store.
  replicas: 1
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {{- include "broker.labels" .root | nindent 6 }}
      app.kubernetes.io/component: {{ .component }}
  template:
    metadata:
      labels: {{- include "broker.labels" .root | nindent 8 }}
        app.kubernetes.io/component: {{ .component }}
      annotations:
        # The broker reloads all other changes as it runs.
        checksum/restart: {{ list $settings $values.secrets | toJson | sha256sum | quote }}
        {{- with .pool.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ $name | quote }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ dig "drain_s" 20 $settings | ceil | add 15 }}
      {{- if $isWorker }}
      hostUsers: false
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {{ .pool.seccompProfile | default (dict "type" "RuntimeDefault") | toJson }}
      containers:
        - name: broker
          image: "{{ required "Set image.repository to where you have pushed the image." $values.image.repository }}:{{ $values.image.tag | default .root.Chart.AppVersion }}"
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args: {{ concat .args (list "--host" "0.0.0.0" "--port" (toString .pool.port)) | toJson }}
          ports: [{name: http, containerPort: {{ .pool.port }}}]
          env: {{ toJson $values.env }}
          envFrom:
            - secretRef: {name: {{ $name | quote }}}
            {{- range $values.existingSecrets }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            {{- if $isWorker }}
            # The kernel gives a sandbox its own /proc only if none of the pod's is covered.
            procMount: Unmasked
            # The default profile forbids mounts.
            appArmorProfile: {type: Unconfined}
            {{- end }}
          startupProbe: {httpGet: {path: /healthz, port: {{ .pool.port }}}, periodSeconds: 2, failureThreshold: 300}
          livenessProbe: {httpGet: {path: /healthz, port: {{ .pool.port }}}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: {{ .pool.port }}}, timeoutSeconds: 5, periodSeconds: 5}
          {{- if and $settings.cluster (not $isWorker) }}
          # The Service goes on sending requests for a moment after a pod is told to stop.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          {{- end }}
          resources: {{ toJson .pool.resources }}
          volumeMounts:
            - {name: config, mountPath: /srv/broker/config, readOnly: true}
            - {name: policies, mountPath: /srv/broker/policies, readOnly: true}
            - {name: data, mountPath: /srv/broker/data}
            - {name: tmp, mountPath: /tmp}
            {{- with $values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap:
            name: {{ $name }}-config
            {{- with $values.configFiles }}
            items:
              - {key: broker.yaml, path: broker.yaml}
              {{- range $path, $_ := . }}
              - {key: {{ include "broker.key" $path | quote }}, path: {{ quote $path }}}
              {{- end }}
            {{- end }}
        - name: policies
          configMap: {name: {{ $name }}-policies}
        - name: data
          {{- if ($settings.cluster).storage }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim: {claimName: {{ $values.persistence.existingClaim | default $name | quote }}}
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- with $values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
      imagePullSecrets: {{ toJson $values.image.pullSecrets }}
      nodeSelector: {{ toJson .pool.nodeSelector }}
      tolerations: {{ toJson .pool.tolerations }}
      affinity: {{ toJson .pool.affinity }}
{{- end }}
