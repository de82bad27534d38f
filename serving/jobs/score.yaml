# Scores a volume in eight shards, each on a GPU. When the job is complete, apply select.yaml.
# Set the image to where you pushed it, and the claim to a volume that every node can write to.
apiVersion: batch/v1
kind: Job
metadata:
  name: macs-score
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  backoffLimitPerIndex: 3
  podFailurePolicy:
    rules:
      # A pre-empted pod is replaced, and continues where it stopped.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # A mistake, or an unreadable volume, would only repeat.
      - action: FailIndex
        onExitCodes:
          operator: In
          values: [2, 3]
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: score
          image: macs-deploy:latest
          args:
            - score
            - cortex.zarr
            - --runtime=tensorrt
            - --threads=8
            - --shard=$(SHARD)/8
            - --out=shards/$(SHARD)-shard
            - --json
          env:
            - name: SHARD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            requests: {cpu: 8, memory: 16Gi}
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: data, mountPath: /cache, subPath: engine-cache}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: em-data}
