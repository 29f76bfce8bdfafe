# promtool, for this machine rather than for a guest. conda-forge's prometheus comes without it.
echo "deb $MIRROR trixie main" > /etc/apt/sources.list
apt-get update
(cd /tmp && apt-get download promtool && dpkg-deb --extract promtool_*.deb promtool)
install -D /tmp/promtool/usr/bin/promtool /usr/local/bin/promtool
rm -r /etc/apt/sources.list /var/lib/apt/lists/*
