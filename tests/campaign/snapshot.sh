# Prints all that a bring-up decides about a host, less what differs from one boot or guest to the next.
cd /
nodeagent status | grep -v '^warning: E247' | sed -E 's/ +[0-9.]+ s  .*//'
# /etc/shadow is left out because it records the day on which each user was made.
# So is the scratch file of an nvidia-ctk that was killed with the daemon. No runtime reads it.
find etc opt run/cdi run/nvidia -type f ! -path 'etc/kubernetes/pki/*' ! -name machine-id ! -name 'shadow*' \
    ! -name nvidia.yaml ! -name 'k8s.device-plugin.*' ! -path 'run/cdi/spec.*.tmp' \
    -exec cksum {} + 2>/dev/null | sort -k3
# A device plugin that has stopped, or has left CDI, leaves its specification behind until the next boot.
if systemctl -q is-active nvidia-device-plugin && systemctl cat nvidia-device-plugin | grep -q STRATEGY=cdi; then
    cksum run/cdi/k8s.device-plugin.*
fi
find etc -type l -printf '%p -> %l\n' | sort
find var/lib/nodeagent -maxdepth 1 -printf '%p\n' | sort
find var/lib/nodeagent -name '*.partial' -o -name '*.unpacking' -o -name '*.tar'
sed -E 's/"(bootId|machine|cudaPassed|fabricRun)":"[^"]*"/\1/g' var/lib/nodeagent/state.json
cat var/lib/nodeagent/upgrade.json usr/.systemd-sysext/extensions 2>/dev/null
dpkg-query -Wf '${db:Status-Abbrev} ${Package} ${Version}\n'
[ ! -e etc/yum.repos.d ] || { rpm -qa | sort; rpm -V $(rpm -qa '*nvidia*') | grep -v /usr/share/; }
ls var/lib/dpkg/updates sys/module
# What withholds a GPU, and what MPS has made and set.
ls -d run/systemd/system/*/*withheld* run/nodeagent-* run/nodeagent/hidden* run/lab/driver/exclusive/* 2>/dev/null
grep -o ' /run/nodeagent-mps[^ ]*' proc/self/mounts
find lib/modules/ -name '*.ko' | sort
find dev -name 'nvidia*' ! -path 'dev/nvidia-caps*' -printf '%p\n' | sort
readlink dev/char/* | grep -v caps | sort -u
grep -E 'hostPath|name: GPU' run/cdi/nvidia.yaml | grep -v caps
dpkg --verify $(dpkg-query -Wf '${db:Status-Status} ${Package}\n' '*nvidia*' | sed -n 's/^installed //p') dpkg |
    grep -v /usr/share/
nvidia-smi -L | sed 's/(UUID: MIG-.*//'
systemctl list-units --plain --no-legend --type=service --state=running,failed,activating \
    'nvidia*' 'dra*' 'nodeagent*' 'containerd*' 'kubelet*'
[ ! -e etc/lab/kubernetes ] || kubectl get nodes,resourceslices -o go-template='{{range .items}}{{if eq .kind "Node"}}
{{- range $name, $value := .metadata.labels}}{{$name}}={{$value}}{{"\n"}}{{end}}
{{- range $name, $value := .status.allocatable}}{{if ne $value "0"}}{{$name}} {{$value}}{{"\n"}}{{end}}{{end -}}
nodeagent/applied {{index .metadata.annotations "nodeagent/applied"}}
{{range .spec.taints}}{{.key}}{{"\n"}}{{end}}
{{- range .status.conditions}}{{.type}} {{.status}}{{"\n"}}{{end}}
{{- else}}{{range .spec.devices}}{{.name}}{{"\n"}}{{end}}{{end}}{{end}}' | grep -v gfd.timestamp
