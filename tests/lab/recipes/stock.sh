# A stock node: no Python, and none of the tools that only the lab's own build needed.
apt-get purge --yes python3-minimal 'python3.*-minimal' 'libpython3*' gcc gpg git '*-dev'
rm -rf /usr/lib/python3*
