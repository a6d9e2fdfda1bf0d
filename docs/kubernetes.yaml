# A sweep of four pods. The indexed Job numbers them, and the headless Service gives the first a name.
# The API server of Kubernetes 1.34 accepts these objects without the RDMA device and IPC_LOCK. No pod of them has run.
#
# "kubectl describe node" shows the name of your cluster's RDMA resource. A pod that asks for none runs on tcp.
# IPC_LOCK lets the NIC pin memory. RoCE also needs the port's interface in the pod, from a second network or hostNetwork.
apiVersion: v1
kind: Service
metadata: {name: sweep}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: sweep}
---
apiVersion: batch/v1
kind: Job
metadata: {name: sweep}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 0
  template:
    spec:
      subdomain: sweep
      restartPolicy: Never
      containers:
        - name: rank
          image: your-image
          command: [ibchan, bench, all_reduce, -b, 1K, -e, 1G, -f, "4"]
          resources: {limits: {nvidia.com/gpu: 1, rdma/rdma_shared_device_a: 1}}
          securityContext: {capabilities: {add: [IPC_LOCK]}}
          env:
            - name: IBCHAN_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            - {name: IBCHAN_SIZE, value: "4"}
            - {name: IBCHAN_ADDR, value: "sweep-0.sweep:7000"}
            - name: IBCHAN_SECRET
              valueFrom: {secretKeyRef: {name: sweep, key: secret}}
