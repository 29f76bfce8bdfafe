# The agent's dependencies, for a guest that has Python. The checkout is mounted at /srv/checkout.
python3 -m venv /srv/venv
/srv/venv/bin/pip install --quiet --require-hashes -r /tmp/requirements/runtime.txt
/srv/venv/bin/pip wheel --quiet --wheel-dir /srv/wheels --require-hashes -r /tmp/requirements/runtime.txt
# With these too, pip can install the agent from a wheel or from git with no index.
sed -n 's/^\([a-z][^ ]*\).*/\1/p' /tmp/requirements/dev.txt > /tmp/constraints
/srv/venv/bin/pip download --quiet --dest /srv/wheels --constraint /tmp/constraints hatchling
echo /srv/checkout > "$(echo /srv/venv/lib/python3*/site-packages)/checkout.pth"
