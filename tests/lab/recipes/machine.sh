# The stand-in hardware and kernel, the servers on the loopback, and the `lab` command.
cd /tmp/lab/machine
install -D -t /usr/lib/lab lib/*
install -t /usr/bin bin/lab
rm /usr/sbin/modprobe
ln -s /usr/bin/kmod /usr/lib/lab/modprobe
install -t /usr/sbin bin/modprobe bin/update-initramfs
install -m 644 etc/modprobe.conf /usr/lib/modprobe.d/zz-lab.conf
install -D -m 644 -t /usr/share/lab etc/faults etc/delays

python=/usr/lib/lab/python
mkdir -p $python/lib/python3/dist-packages
cp -r ../standins $python/lib/python3/dist-packages
python3 -m compileall -q $python/lib/python3/dist-packages/standins

cp -r units/* /usr/lib/systemd/system
systemctl enable lab-hardware.service lab-booted.service lab-imds.socket lab-archive.socket lab-registry.socket
systemctl mask console-getty.service apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer \
    ldconfig.service systemd-update-done.service systemd-logind.service
# Each unit that systemd has loaded adds to the cost of every reload, and a guest has no use for these.
(
    cd /usr/lib/systemd/system
    rm multi-user.target.wants/getty.target multi-user.target.wants/systemd-ask-password-wall.path \
        multi-user.target.wants/systemd-user-sessions.service timers.target.wants/*
    find sockets.target.wants -name 'systemd-*' ! -name 'systemd-journald*' -delete
    find sysinit.target.wants -type l ! -name 'systemd-journal*' ! -name systemd-modules-load.service \
        ! -name systemd-sysusers.service ! -name systemd-tmpfiles-setup.service -delete
    cd /etc/systemd/system
    rm timers.target.wants/* sysinit.target.wants/systemd-pstore.service multi-user.target.wants/remote-fs.target
    ln -s /usr/lib/systemd/system/multi-user.target default.target
)
# A guest has nothing for them to find, and they would run at every reload.
rm /usr/lib/systemd/system-generators/*
# Empty, not missing: a first boot would apply presets and enable every unit.
: > /etc/machine-id

rm -f /etc/apt/apt.conf.d/70debconf

mkdir -p /var/lib/lab/faults /var/lib/lab/delays /var/lib/lab/bound /var/log/lab /var/log/journal
mkdir -p /var/lib/lab/mig/pending /var/lib/lab/mig/current
install -m 666 /dev/null /var/log/lab/calls
modules=/lib/modules/$(uname -r)
mkdir -p "$modules"
touch "$modules/modules.order" "$modules/modules.builtin" "$modules/modules.builtin.modinfo"
depmod
