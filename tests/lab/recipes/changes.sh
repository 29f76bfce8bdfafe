# In a guest: runs the script $1, and writes what that changed to stdout as a tar archive.
touch /run/before
sleep 0.02
sh -euc "$1" >&2
cd /
find boot etc usr var/lib -xdev -cnewer /run/before ! -path etc/machine-id ! -path 'var/lib/containerd*' -print0 |
    tar --create --no-recursion --null --files-from=-
