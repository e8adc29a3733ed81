"""Manifests as people write them, for `generate k8s --from`."""

MIXED = """\
# Our modèle, 日本 😀.
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data:
  CUDA_CACHE_MAXSIZE: "5000000000"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  selector:
    matchLabels: &labels {app: web}
  template:
    metadata:
      labels: *labels
    spec:
      containers:
      - name: proxy
        image: absent.invalid/proxy:1
      - name: model   # the big one
        image: absent.invalid/model:1
        envFrom:
        - configMapRef: {name: settings}
        resources:
          limits:
            nvidia.com/gpu: 1
        env:
        - name: TRITON_CACHE_DIR
          value: /opt/my triton
        - name: GREETING
          value: |
            two
            lines

      # About volumes.
      volumes:
      - name: key
        secret: {secretName: key, defaultMode: 0440}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: pair}
spec:
    serviceName: pair
    selector: {matchLabels: {app: pair}}
    template:
        metadata: {labels: {app: pair}}
        spec:
            initContainers:
                -   name: first
                    image: absent.invalid/proxy:1
            containers:
                -   name: left
                    image: absent.invalid/model:1
                    resources: &gpu {limits: {nvidia.com/gpu: 1}}
                -   name: right
                    image: absent.invalid/other:1
                    resources: *gpu
...
---
apiVersion: batch/v1
kind: Job
metadata: {name: once}
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - &base
          name: one
          image: absent.invalid/model:1
          env: []
          resources: {limits: {nvidia.com/gpu: "1"}}
        - <<: *base
          name: helper
          resources: {}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: nightly}
spec:
  schedule: "0 3 * * *"
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: Never
          securityContext: {runAsUser: 1234}
          containers:
            - name: train
              image: absent.invalid/model:1
              resources: {limits: {nvidia.com/mig-1g.5gb: 1}}
"""
