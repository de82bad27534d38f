# Merges the shards of score.yaml into one queue. It fails, and says why, if one is missing.
apiVersion: batch/v1
kind: Job
metadata:
  name: macs-select
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: select
          image: macs-deploy:latest
          command: [sh, -c, "macs-deploy select shards/*-shard --out round1 --json"]
          resources:
            requests: {cpu: 4, memory: 8Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: em-data}
