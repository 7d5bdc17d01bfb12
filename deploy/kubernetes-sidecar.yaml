# An application that reaches Vault through a sidecar (Kubernetes 1.29 or later).
# The application's image is a placeholder. scripts/package writes the sidecar's to target/dist, for
# each architecture. Import it on each node, where it gets the name below:
#   ctr --namespace k8s.io images import freshtls-0.2.0-x86_64.oci.tar
# Or copy it to your registry, and put that name below:
#   skopeo copy oci-archive:freshtls-0.2.0-x86_64.oci.tar docker://registry.example/freshtls:0.2.0
# It has no shell and no CA bundle, and runs as the user 65532.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  selector:
    matchLabels: { app: app }
  template:
    metadata:
      labels: { app: app }
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      terminationGracePeriodSeconds: 60
      initContainers:
        - name: freshtls
          image: localhost/freshtls:0.2.0
          # This makes it a sidecar: it starts before the application and stops after it.
          restartPolicy: Always
          args:
            - proxy
            # It serves its own user and root. For an application with another runAsUser, add --allow-user.
            - --listen=127.0.0.1:8200
            - --to=https://vault.vault.svc:8200
            - --cert=/tls/tls.crt
            - --key=/tls/tls.key
            - --ca=/tls/ca.crt
            # The kubelet probes the pod's address. This port lends no identity.
            - --metrics=0.0.0.0:9464
            - --log-format=json
          ports:
            - { name: metrics, containerPort: 9464 }
          # There is no liveness probe, because a restart cures no expired certificate.
          startupProbe:
            httpGet: { path: /health, port: 9464 }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /health, port: 9464 }
          resources:
            requests: { cpu: 10m, memory: 32Mi }
            limits: { memory: 128Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            # Never with subPath: such a mount is not updated.
            - { name: tls, mountPath: /tls, readOnly: true }
      containers:
        - name: app
          image: registry.example/app:1.0.0
          env:
            - { name: VAULT_ADDR, value: "http://127.0.0.1:8200" }
      volumes:
        - name: tls
          secret: { secretName: app-tls, defaultMode: 0440 }
