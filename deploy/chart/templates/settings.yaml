{{- with .Values.settings }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: selvedge-values
  namespace: {{ $.Release.Namespace }}
data:
  {{- range $flag, $value := . }}
  SELVEDGE_{{ $flag | upper | replace "-" "_" }}:
    {{- if kindIs "slice" $value }} {{ join "," $value | quote }}
    {{- else if kindIs "float64" $value }} {{ int $value | quote }}
    {{- else if kindIs "bool" $value }} {{ ternary "on" "off" $value | quote }}
    {{- else }} {{ quote $value }}
    {{- end }}
  {{- end }}
{{- end }}
