{{/* The usual labels, merged with an admin's. It takes a list of what warmset.labels takes, and a map. */}}
{{- define "warmset.labelsWith" -}}
{{- merge (deepCopy (last . | default dict)) (include "warmset.labels" (first .) | fromYaml) | toYaml }}
{{- end }}

{{/* The variables that set up a program's log, as a JSON object. It takes the root. */}}
{{- define "warmset.logEnv" -}}
{{- dict
  "WARMSET_LOG_FORMAT" (.Values.logFormat | default "text")
  "WARMSET_LOG_LEVEL" (.Values.logLevel | default "info")
  | toJson
}}
{{- end }}

{{/* A container's port and its probes. It takes the port's number. */}}
{{- define "warmset.endpoint" -}}
ports:
  - {name: metrics, containerPort: {{ . }}}
# This waits for a minute, because a restart helps a stuck process but not a busy node.
livenessProbe:
  httpGet: {port: metrics, path: /healthz}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {port: metrics, path: /readyz}
  periodSeconds: 2
  timeoutSeconds: 10
{{- end }}
