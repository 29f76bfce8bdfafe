apiVersion: v1
kind: Pod
metadata:
  name: @NAME@
spec:
  hostNetwork: true
  dnsPolicy: Default
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: smi
      image: localhost/busybox:lab
      imagePullPolicy: Never
      # The image has no nvidia-smi: only the NVIDIA runtime or CDI can have put it there.
      command: [sh, -c, nvidia-smi -L && env | sed -n /^NVIDIA_GD/p && ls /dev/nvidia*]
      resources:
        limits:
          nvidia.com/gpu: 1
