# The agent's dependencies. Its own code is mounted at /srv/checkout when a guest boots.
python3 -m venv /srv/venv
/srv/venv/bin/pip install --quiet --no-cache-dir --require-hashes -r /tmp/requirements/runtime.txt
echo /srv/checkout > "$(echo /srv/venv/lib/python3*/site-packages)/checkout.pth"
