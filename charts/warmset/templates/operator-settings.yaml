{{- $operator := dict "root" $ "component" "operator" }}
{{- $policies := list "Fastest" "Residency" "RoundRobin" "LeastLoaded" "MostMemoryFree" "BestCompute" "WeightedRandom" }}
{{- if not (has .Values.placement.defaultPolicy $policies) }}
{{- fail (printf "set placement.defaultPolicy to one of %s" (join ", " $policies)) }}
{{- end }}
# The operator watches this, so a change needs no restart.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "warmset.name" $operator }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "warmset.labels" $operator | nindent 4 }}
data:
  defaultPolicy: {{ .Values.placement.defaultPolicy | quote }}
  {{- range list
    (list "workerIdleSeconds" "worker" "idleSeconds" 0)
    (list "claimIdleSeconds" "worker" "claimIdleSeconds" 0)
    (list "workerStartSeconds" "worker" "startSeconds" 1)
    (list "oomCooldownSeconds" "placement" "oomCooldownSeconds" 0)
    (list "lostNodeSeconds" "placement" "lostNodeSeconds" 0)
    (list "lostPluginSeconds" "placement" "lostPluginSeconds" 1)
  }}
  {{- $section := index . 1 }}
  {{- $name := index . 2 }}
  {{- $least := last . }}
  {{- $seconds := index $.Values $section $name | toJson | trimAll "\"" }}
  {{- if or (not (regexMatch "^[0-9]{1,9}$" $seconds)) (lt (atoi $seconds) $least) }}
  {{- fail (printf "set %s.%s to a whole number of seconds from %d to 999999999" $section $name $least) }}
  {{- end }}
  {{ first . }}: {{ $seconds | quote }}
  {{- end }}
