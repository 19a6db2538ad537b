# Three nodes under Kubeflow Trainer 2. Set the image, the GPUs and the script, provide the claim `train-runs`
# (ReadWriteMany), and then:
#
#   kubectl create secret generic train-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/kubeflow.yaml
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: regroup
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  # The torch policy sets PET_NNODES, PET_NPROC_PER_NODE, PET_NODE_RANK, PET_MASTER_ADDR and PET_MASTER_PORT.
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 6
              podReplacementPolicy: Failed
              podFailurePolicy:
                rules:
                  - action: Ignore
                    onPodConditions:
                      - type: DisruptionTarget
                  - action: Ignore
                    onExitCodes:
                      operator: In
                      values: [143]
                  - action: FailJob
                    onExitCodes:
                      operator: In
                      values: [2]
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 120
                  shareProcessNamespace: true
                  enableServiceLinks: false
                  containers:
                    - name: node
                      image: your-training-image
                      env:
                        - name: PET_LOCAL_ADDR
                          valueFrom:
                            fieldRef:
                              fieldPath: status.podIP
                        # Kubeflow gives the nodes no secret, and pods have no shared home.
                        - name: REGROUP_TOKEN
                          valueFrom:
                            secretKeyRef:
                              name: train-token
                              key: token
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
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef:
    kind: TrainingRuntime
    name: regroup
  trainer:
    numNodes: 3
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 8
    command:
      - regroup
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
