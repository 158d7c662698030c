{{/* The value defaultRuntime, which an upgrade with --reuse-values may lack. */}}
{{- define "warmset.askedDefaultRuntime" -}}
{{- ternary .Values.defaultRuntime "vllm" (hasKey .Values "defaultRuntime") -}}
{{- end }}

{{/* The same, or nothing if it names one of the chart's runtimes that is turned off. */}}
{{- define "warmset.defaultRuntime" -}}
{{- $name := include "warmset.askedDefaultRuntime" . }}
{{- $runtimes := .Values.runtimes | default dict }}
{{- $isCharts := or (hasKey $runtimes $name) (.Files.Get (printf "files/runtimes/%s.yaml" $name)) }}
{{- $values := get $runtimes $name }}
{{- if or (not $isCharts) (and $values (dig "enabled" true $values)) }}{{ $name }}{{ end }}
{{- end }}
