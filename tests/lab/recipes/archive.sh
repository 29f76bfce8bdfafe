# The stand-in packages, in signed repositories under /srv/archive, and the registry's content.
install -D -t /usr/lib/lab /usr/lib/lab/build/docker-registry
install -D -m 644 -t /usr/share/lab /tmp/lab/packages/files/registry.yaml
# In a network of its own, the registry takes none of this machine's ports.
unshare --net sh -euc '
    ip link set lo up
    /usr/lib/lab/docker-registry serve /usr/share/lab/registry.yaml &
    timeout 20 sh -c "until ss -Hltn | grep -q :5001; do sleep 0.1; done"
    PATH=$PATH:/usr/local/bin python3 -B /tmp/lab/packages/publish.py'
rm -rf /var/lib/rpm
