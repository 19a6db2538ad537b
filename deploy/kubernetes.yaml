# Three nodes as an Indexed Job. Set the image, the GPUs and the script, provide the claim `train-runs`
# (ReadWriteMany), and then:
#
#   kubectl create secret generic train-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Headless: each pod is `train-<index>.train`, and is so before it is ready.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
  ports:
    - name: rendezvous
      port: 29500
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # Regroup restarts workers inside the pods. This counts pods that fail, and losing pod 0 fails all three.
  backoffLimit: 6
  # Two pods with one index would be refused as a duplicate node rank.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # When one pod is evicted, the others save and exit with this status.
      - action: Ignore
        onExitCodes:
          operator: In
          values: [143]
      # Bad usage: a new pod would fail in the same way.
      - action: FailJob
        onExitCodes:
          operator: In
          values: [2]
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # Longer than --shutdown-timeout, so that workers can save.
      terminationGracePeriodSeconds: 120
      # The pause process becomes process 1, and reaps the orphans of a killed worker.
      shareProcessNamespace: true
      # Otherwise each Service in the namespace adds variables, and one named `regroup-…` would add Regroup's.
      enableServiceLinks: false
      containers:
        - name: train
          image: your-training-image
          command: [regroup]
          args:
            - --nnodes=3
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - --master-port=29500
            - --local-addr=$(POD_IP)
            - --nproc-per-node=8
            - --max-restarts=10
            - --restart-window=6h
            - --give-up-after=4
            - --on-nan=rollback
            - --collective-timeout=auto
            - --progress-timeout=auto
            - --health-check-timeout=10m
            - --init-timeout=30m
            - --shutdown-timeout=100s
            - --max-log-size=100MB
            - --run-dir=/runs/train
            - train.py
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: REGROUP_TOKEN
              valueFrom:
                secretKeyRef:
                  name: train-token
                  key: token
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - name: runs
              mountPath: /runs
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: train-runs
        - name: shared-memory
          emptyDir:
            medium: Memory
