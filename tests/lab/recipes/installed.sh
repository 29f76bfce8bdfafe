# In a guest: installs the deb on stdin, and writes what that changed to stdout as a tar archive.
cat > /run/nodeagent.deb
sleep 0.02
apt-get install --yes /run/nodeagent.deb >&2
cd /
find etc usr var/lib/dpkg var/lib/systemd -xdev -cnewer /run/nodeagent.deb -print0 |
    tar --create --no-recursion --null --files-from=-
