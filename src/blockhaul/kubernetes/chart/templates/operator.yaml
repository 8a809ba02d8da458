{{- if .Values.operator.enabled }}
{{- $values := .Values.operator }}
{{- $probes := dict "port" 8080 "scheme" "HTTP" }}
{{- $part := dict "root" $ "name" "operator" "values" $values "probes" $probes }}
{{ include "blockhaul.deployment" $part }}
      serviceAccountName: blockhaul-operator
      containers:
        - {{- include "blockhaul.container" $part | nindent 10 }}
          args:
            - --metrics-listen=0.0.0.0:8080
            - --namespace={{ .Release.Namespace }}
            - {{ print "--mover-image=" (include "blockhaul.image" .) | quote }}
            - --mover-pull-policy={{ .Values.image.pullPolicy }}
            {{- with $values.movers }}
            - --movers-per-node={{ .perNode }}
            - --max-movers={{ .max }}
            - --mover-cpus={{ .cpus }}
            - {{ print "--mover-memory=" .memory | quote }}
            - {{ print "--mover-start-timeout=" .startTimeout | quote }}
            {{- range $key, $value := .nodeSelector }}
            - {{ print "--mover-node-selector=" $key "=" $value | quote }}
            {{- end }}
            {{- range .tolerations }}
            - {{ print "--mover-toleration=" . | quote }}
            {{- end }}
            {{- end }}
            {{- with $values.clusterName }}
            - {{ print "--cluster-name=" . | quote }}
            {{- end }}
            {{- if $values.spokeSecret }}
            - --spoke-config=/etc/blockhaul/spoke/spoke.toml
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- range $values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $values.spokeSecret }}
            - {name: spoke, mountPath: /etc/blockhaul/spoke, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with $values.spokeSecret }}
        - {name: spoke, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
{{ include "blockhaul.companions" $part }}
{{- end }}
