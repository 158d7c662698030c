{{- $operator := dict "root" $ "component" "operator" }}
{{- $policies := list "Fastest" "Residency" "RoundRobin" "LeastLoaded" "MostMemoryFree" "BestCompute" "WeightedRandom" }}
{{- if not (has .Values.placement.defaultPolicy $policies) }}
{{- fail (printf "set placement.defaultPolicy to one of %s" (join ", " $policies)) }}
{{- end }}
{{- $idle := toJson .Values.worker.idleSeconds | trimAll "\"" }}
{{- if not (regexMatch "^[0-9]{1,9}$" $idle) }}
{{- fail "set worker.idleSeconds to a whole number of seconds from 0 to 999999999" }}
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
  workerIdleSeconds: {{ $idle | quote }}
