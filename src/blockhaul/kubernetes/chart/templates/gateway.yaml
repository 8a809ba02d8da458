{{- if .Values.gateway.enabled }}
{{- $values := .Values.gateway }}
{{- if eq (empty $values.store) (empty $values.claim) }}
{{- fail "the gateway needs one place for its objects; set either gateway.store or gateway.claim" }}
{{- end }}
{{- if and $values.store (not (hasPrefix "s3://" (lower $values.store))) }}
{{- fail "a pod's own disk does not last; give gateway.store an s3:// URL, or set gateway.claim" }}
{{- end }}
{{- if eq (empty $values.tlsSecret) (not $values.insecure) }}
{{- fail "set either gateway.tlsSecret, or gateway.insecure=true for plain HTTP" }}
{{- end }}
{{- $tenants := required "name a Secret that holds tenants.toml in gateway.tenantsSecret" $values.tenantsSecret }}
{{- $probes := dict "port" 9877 "scheme" "HTTP" }}
{{- $part := dict "root" $ "name" "gateway" "values" $values "probes" $probes }}
{{- /* A lone replica's PVC may not be attached to two nodes. */}}
{{- $_ := set $part "recreate" (and $values.claim (eq (int $values.replicas) 1)) }}
{{ include "blockhaul.deployment" $part }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      containers:
        - {{- include "blockhaul.container" $part | nindent 10 }}
          args:
            - {{ $values.store | default "/store" | quote }}
            - --tenants=/etc/blockhaul/tenants/tenants.toml
            - --listen=0.0.0.0:9000
            - --metrics-listen=0.0.0.0:9877
            - {{ print "--bucket=" $values.bucket | quote }}
            - --processes={{ $values.processes }}
            - --drain-delay=5s
            - --drain-timeout=25s
            {{- if $values.tlsSecret }}
            - --tls-cert=/etc/blockhaul/tls/tls.crt
            - --tls-key=/etc/blockhaul/tls/tls.key
            {{- else }}
            - --insecure
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson $values.env }}
          {{- with $values.storeSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: gateway, containerPort: 9000}
            - {name: metrics, containerPort: 9877}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tenants, mountPath: /etc/blockhaul/tenants, readOnly: true}
            {{- if $values.tlsSecret }}
            - {name: tls, mountPath: /etc/blockhaul/tls, readOnly: true}
            {{- end }}
            {{- if $values.claim }}
            - {name: store, mountPath: /store}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: tenants, secret: {secretName: {{ quote $tenants }}, defaultMode: 0440}}
        {{- with $values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- with $values.claim }}
        - {name: store, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
{{ include "blockhaul.companions" $part }}
{{- end }}
