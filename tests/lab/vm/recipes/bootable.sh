# The way in, and no boot-time work that a test does not need.
cd /tmp/lab/vm/guest
install -D -t /usr/lib/lab lab-shell
install -m 644 -t /usr/lib/systemd/system lab-shell.service
systemctl enable lab-shell.service
systemctl mask getty.target apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer \
    ldconfig.service systemd-update-done.service systemd-hwdb-update.service
# Empty, not missing: a first boot would apply presets and enable every unit.
: > /etc/machine-id
rm -f /etc/apt/apt.conf.d/70debconf
