apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: @NAME@
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.nvidia.com
---
apiVersion: v1
kind: Pod
metadata:
  name: @NAME@
spec:
  hostNetwork: true
  dnsPolicy: Default
  restartPolicy: Never
  resourceClaims:
    - name: gpu
      resourceClaimName: @NAME@
  containers:
    - name: smi
      image: localhost/busybox:lab
      imagePullPolicy: Never
      command: [sh, -c, nvidia-smi -L && ls /dev/nvidia*]
      resources:
        claims:
          - name: gpu
    - name: second
      image: localhost/busybox:lab
      imagePullPolicy: Never
      command: [sh, -c, nvidia-smi -L && ls /dev/nvidia*]
      resources:
        claims:
          - name: gpu
